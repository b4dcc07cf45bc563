"""Scout: Lookahead at a rate chosen from the updates of each period."""

from typing import Any

import torch
from torch import Tensor

from optdsl.optim.wrapper.lookahead import Lookahead
from optdsl.runtime import layers

_COHERENCE = "takes the mean over all parameters of each one's coherence"
_MEASURING = layers.Needs(whole_parameters=_COHERENCE, whole_model=_COHERENCE, whole_steps=_COHERENCE)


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

    def _needs(self) -> layers.Needs:
        return _MEASURING if self.sync_period > 1 else super()._needs()

    def _buffer_dtypes(self, group: dict[str, Any], param: Tensor) -> dict[str, torch.dtype]:
        dtype = layers.buffer_dtype(group, param)
        # The square of an ordinary update is below fp16's range.
        squares = torch.bfloat16 if dtype == torch.float16 else dtype
        return {"slow": dtype, "previous": dtype, "squares": squares, "highest": dtype, "lowest": dtype}

    def _new_buffers(self, group: dict[str, Any], param: Tensor) -> layers.Buffers:
        # Zeros are right in the middle of a period too: the parameter's updates so far were zero.
        slow, dtypes = super()._new_buffers(group, param)["slow"], self._buffer_dtypes(group, param)
        statistics = {name: torch.zeros_like(slow, dtype=dtypes[name]) for name in ("squares", "highest", "lowest")}
        return {"slow": slow, "previous": slow.clone(), **statistics}

    def _observing_pass(self, count: int, ends_period: bool) -> str | None:
        if ends_period:
            return "measure" if count > 1 else None
        return {1: "record_first", 2: "record_second"}.get(count, "record")

    def _rate(self) -> float | Tensor:
        each = [own["coherence"] for own in self._buffers.values() if "coherence" in own]
        if self._steps_since_sync == 1 or not each:
            return self.sync_rate
        coherence = torch.stack([value.to(each[0].device) for value in each]).nanmean()
        rate = (1 - coherence).nan_to_num(0.0).clamp(min=self.sync_rate)
        # On an accelerator the rate stays a tensor: reading it would wait for the device.
        return rate.item() if rate.is_cpu else rate
