"""Clipping the gradients of several optimizers by their joint norm, without writing `.grad`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from optdsl.optim.wrapper._shards import layout_of, local, shard_groups
from optdsl.optim.wrapper._tiles import sum_dtype, tiles, widen
from optdsl.optim.wrapper.lookahead import Lookahead


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that reads the gradients, inside any wrappers."""
    return innermost(optimizer.base_optimizer) if isinstance(optimizer, Lookahead) else optimizer


@torch.no_grad()
def gradient_norm(optimizers: Sequence[Optimizer]) -> Tensor:
    """The 2-norm of all gradients, over all their shards."""
    squares, others = [], []
    for optimizer in optimizers:
        if (fused := _fused(optimizer)) is not None:
            squares.append(fused._gradient_squares())
        else:
            others += _params(optimizer)
    return _total(squares + _squares_by_layout(others)).sqrt()


@contextmanager
def scaled_gradients(optimizer: Optimizer, factor: Tensor) -> Iterator[None]:
    """Within the block, a step of `optimizer` sees its gradients times `factor`."""
    if (fused := _fused(optimizer)) is not None:
        fused._gradient_factor = factor
        try:
            yield
        finally:
            fused._gradient_factor = None
        return
    # Any other optimizer gets scaled copies. On the CPU it costs nothing to see that it needs none.
    unclipped = factor.is_cpu and factor.item() == 1
    originals = [] if unclipped else [(param, param.grad) for param in _params(optimizer) if param.grad is not None]
    try:
        for param, grad in originals:
            param.grad = _scaled(grad, factor)
        yield
    finally:
        for param, grad in originals:
            param.grad = grad


def _fused(optimizer: Optimizer) -> Any:
    """The generated optimizer inside `optimizer`, which scales gradients as its kernels load them, or `None`."""
    inner = innermost(optimizer)
    return inner if hasattr(type(inner), "_gradient_squares") else None


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def _scaled(grad: Tensor, factor: Tensor) -> Tensor:
    if factor.is_cpu:
        return grad * factor.item()
    return grad * factor.to(local(grad).device)


def _total(terms: list[Tensor]) -> Tensor:
    if not terms:
        return torch.zeros((), dtype=torch.float64)
    # Summing where the first accelerator's term is saves waiting for it.
    device = next((term.device for term in terms if not term.is_cpu), terms[0].device)
    return torch.stack([term.to(device, sum_dtype(device)) for term in terms]).sum()


def _squares_by_layout(params: list[Tensor]) -> list[Tensor]:
    """Sums of squared gradients, one for each way that `params` are sharded. Every rank joins every collective."""
    by_layout: dict[Any, list[Tensor]] = {}
    for param in params:
        by_layout.setdefault(layout_of(param), []).append(param)
    sums = []
    for layout, alike in by_layout.items():
        total = _total([term for param in alike for term in _local_squares(param)])
        for group in shard_groups(alike[0]):
            total = total if total.device.type == layout[0].device_type else total.to(layout[0].device_type)
            dist.all_reduce(total, group=group)
        sums.append(total)
    return sums


def _local_squares(param: Tensor) -> Iterator[Tensor]:
    grad: Any = param.grad
    if grad is None:
        return
    if (layout := layout_of(param)) != layout_of(grad) and layout is not None:
        # Tensor parallelism leaves some gradients as partial sums.
        grad = grad.redistribute(*layout)
    for (tile,) in tiles(grad.coalesce().values() if grad.is_sparse else grad):
        yield widen(tile).square().sum()
