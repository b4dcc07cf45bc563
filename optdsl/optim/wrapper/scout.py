"""Scout: Lookahead at a rate chosen from the updates of each period."""

import math

import torch
from torch import Tensor

from optdsl.optim.wrapper._checkpoint import Buffers
from optdsl.optim.wrapper._shards import local, pool_over_shards
from optdsl.optim.wrapper._tiles import DROPPED_BITS, round_with_noise, sum_dtype, tiles, widen
from optdsl.optim.wrapper.lookahead import Lookahead

# `previous` holds the weights after the last step. Of the updates since the last synchronisation, `squares` is the sum
# of squared deviations from their mean, and `highest` and `lowest` are the extremes. The mean itself needs no buffer:
# updates add up to `previous - slow`.
_BUFFERS = ("slow", "previous", "squares", "highest", "lowest")
# 2**16 divided by the golden ratio: its multiples spread evenly over 16 bits.
_DITHER_STRIDE = 40503


class Scout(Lookahead):
    """Lookahead with a rate chosen at each synchronisation from the updates since the last one.

        c = std(updates) / max(abs(updates - mean(updates)))        for each element
        coherence = the mean over parameters of the mean of c over each one's elements
        rate = max(1 - coherence, sync_rate)

    Elements whose updates varied by no more than the rounding of the weight are left out, and so is a parameter with
    no others. If nothing is left, the rate is `sync_rate`. Five copies of the parameters are kept, at any period.

    Args:
        base_optimizer: any `torch.optim.Optimizer`.
        sync_rate: the lowest rate, from 0 to 1.
        sync_period: the number of steps between synchronisations.

    Example:
        >>> optimizer = Scout(torch.optim.AdamW(torch.nn.Linear(4, 2).parameters()), sync_rate=0.2)
    """

    _kind = "Scout"

    def _buffer_dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        # The square of an ordinary update is below fp16's range.
        squares = torch.bfloat16 if param.dtype == torch.float16 else param.dtype
        return dict.fromkeys(_BUFFERS, param.dtype) | {"squares": squares}

    def _new_buffers(self, param: Tensor) -> Buffers:
        # Right in the middle of a period too: the parameter's updates so far were zero.
        weights = param.detach()
        return {
            name: weights.clone() if name in ("slow", "previous") else torch.zeros_like(weights, dtype=dtype)
            for name, dtype in self._buffer_dtypes(param).items()
        }

    @torch.no_grad()
    def _observe_step(self, ends_period: bool) -> float | Tensor:
        count = self._steps_since_sync
        if count == 1:
            # One update has no spread, and `previous - slow` gives it back.
            if not ends_period:
                for param, own in self._buffers.items():
                    own["previous"].copy_(param)
            return self.sync_rate
        if not ends_period:
            for param, own in self._buffers.items():
                for weights, *buffers in tiles(param, *(own[name] for name in _BUFFERS)):
                    _record_update(weights, buffers, count)
            return self.sync_rate
        return self._choose_rate(count)

    def _choose_rate(self, count: int) -> float | Tensor:
        # Frozen parameters have a row too, so that every rank brings the same table to the collective.
        params = [param for group in self.param_groups for param in group["params"]]
        if not params:
            return self.sync_rate
        device = local(params[0]).device
        nothing = torch.zeros(2, dtype=sum_dtype(device), device=device)
        rows = []
        for param in params:
            own = self._buffers.get(param)
            pieces = () if own is None else tiles(param, *(own[name] for name in _BUFFERS))
            sums = [_coherence_sums(weights, buffers, count) for weights, *buffers in pieces]
            rows.append(torch.stack(sums).sum(0).to(nothing) if sums else nothing)
        totals, varied = pool_over_shards(torch.stack(rows), params).unbind(1)
        counted = (varied > 0).sum()
        coherence = (totals / varied.clamp(min=1)).sum() / counted.clamp(min=1)
        rate = torch.where(counted > 0, 1 - coherence, 0).clamp(min=self.sync_rate)
        # On an accelerator the rate stays a tensor: reading it would wait for the device.
        return rate.item() if rate.is_cpu else rate


def _include_update(weights: Tensor, slow: Tensor, previous: Tensor, statistics: list[Tensor], count: int) -> None:
    """Welford's recurrence for update number `count`, from 2 on. It writes `statistics` and spoils `previous`."""
    squares, highest, lowest = statistics
    update = weights - previous
    earlier_sum = previous.sub_(slow)
    torch.maximum(earlier_sum if count == 2 else highest, update, out=highest)
    torch.minimum(earlier_sum if count == 2 else lowest, update, out=lowest)
    deviation = update.sub_(earlier_sum, alpha=1 / (count - 1))
    if count == 2:
        squares.zero_()
    squares.addcmul_(deviation, deviation, value=(count - 1) / count)


def _record_update(weights: Tensor, buffers: list[Tensor], count: int) -> None:
    slow, previous, *statistics = map(widen, buffers)
    _include_update(widen(weights), slow, previous, statistics, count)
    buffers[1].copy_(weights)
    if weights.dtype in DROPPED_BITS:
        # Rounded to nearest, a 16-bit sum stops growing in a long period.
        round_with_noise(statistics[0], torch.bfloat16, count * _DITHER_STRIDE % (1 << 16))
        for buffer, values in zip(buffers[2:], statistics, strict=True):
            buffer.copy_(values)


def _coherence_sums(weights: Tensor, buffers: list[Tensor], count: int) -> Tensor:
    """Take in a period's last update. Returns the sum of c over the elements that varied, and their number.

    All buffers but `slow` serve as scratch space: the next period writes them before it reads them.
    """
    eps = torch.finfo(weights.dtype).eps
    weights = widen(weights)
    slow, previous, *statistics = map(widen, buffers)
    _include_update(weights, slow, previous, statistics, count)
    squares, highest, lowest = statistics

    total = torch.sub(weights, slow, out=previous)
    above = highest.sub_(total, alpha=1 / count)
    below = lowest.sub_(total, alpha=1 / count).neg_()
    c = squares.div_(count - 1).sqrt_().div_(torch.maximum(above, below, out=previous))
    # These bounds hold for any `count` numbers. They keep c sound where the squares underflow or overflow.
    c.nan_to_num_().clamp_(math.sqrt(count) / (count - 1), math.sqrt(count / (count - 1)))

    # Equal steps change a weight by amounts that differ by up to one ulp. That is rounding, not variation.
    spread = above.add_(below)
    magnitude = torch.maximum(torch.abs(weights, out=below), torch.abs(slow, out=previous), out=below)
    varied = torch.gt(spread, magnitude.mul_(eps), out=previous)
    # In float64 the sum of a tile is exact, so the rate does not depend on the number of threads.
    dtype = sum_dtype(c.device)
    return torch.stack([c.mul_(varied).sum(dtype=dtype), varied.sum().to(dtype)])
