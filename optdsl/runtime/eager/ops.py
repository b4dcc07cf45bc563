"""The language's operations on tensors and Python numbers alike, for generated eager functions.

Scalars stay Python floats where they can: these are float64 on any device, and cost no kernel launch.
"""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optdsl import ieee
from optdsl.runtime.backend.frame import UNSET, constant
from optdsl.runtime.params import draws

Value = Any


def _tensors(*values: Value) -> list[Tensor]:
    like = builtins.max((v for v in values if isinstance(v, Tensor)), key=lambda tensor: tensor.ndim)
    return [v if isinstance(v, Tensor) else constant(v, like.dtype, like.device) for v in values]


def _away_from_poles(function: Callable[..., Tensor], *operands: Value, pole_at_zero: bool = False) -> Tensor:
    """`function`, with no gradient where it is singular: zero times infinity would leak from a side not taken."""
    result = function(*operands)
    if not result.requires_grad:
        return result
    regular = result.isfinite() & (operands[0] != 0) if pole_at_zero else result.isfinite()
    # Once spread, a float64 scalar would widen the result.
    arithmetic = torch.promote_types(result.dtype, torch.float32)
    safe = (torch.where(regular, v.to(arithmetic), 1.0) if isinstance(v, Tensor) else v for v in operands)
    return torch.where(regular, function(*safe).to(result.dtype), result.detach())


def _unary(on_tensor: Callable[[Tensor], Tensor], on_float: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: on_tensor(x) if isinstance(x, Tensor) else on_float(x)


abs = _unary(torch.abs, ieee.abs)
ceil = _unary(torch.ceil, ieee.ceil)
cos = _unary(torch.cos, ieee.cos)
exp = _unary(lambda x: _away_from_poles(torch.exp, x), ieee.exp)
floor = _unary(torch.floor, ieee.floor)
isfinite = _unary(torch.isfinite, ieee.isfinite)
log = _unary(lambda x: _away_from_poles(torch.log, x), ieee.log)
log1p = _unary(lambda x: _away_from_poles(torch.log1p, x), ieee.log1p)
negate = _unary(torch.logical_not, ieee.negate)
normal = _unary(lambda x: draws.normal(x).to(x.dtype), lambda x: draws.normal(torch.tensor(x, device="cpu")).item())
round = _unary(torch.round, ieee.round)
sigmoid = _unary(torch.sigmoid, ieee.sigmoid)
sign = _unary(torch.sign, ieee.sign)
sin = _unary(torch.sin, ieee.sin)
sqrt = _unary(lambda x: _away_from_poles(torch.sqrt, x, pole_at_zero=True), ieee.sqrt)
tanh = _unary(torch.tanh, ieee.tanh)
bfloat16 = _unary(lambda x: x.bfloat16().to(x.dtype), ieee.bfloat16)
to_bfloat16 = _unary(lambda x: x.bfloat16() if x.ndim else x.bfloat16().to(x.dtype), ieee.bfloat16)
indicator = _unary(lambda x: x.to(_widest(x.device)), float)
neg: Callable[[Value], Value] = operator.neg
both: Callable[[Value, Value], Value] = operator.and_
either: Callable[[Value, Value], Value] = operator.or_


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _has_tensor(a: Value, b: Value) -> bool:
    return isinstance(a, Tensor) or isinstance(b, Tensor)


def div(a: Value, b: Value) -> Value:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype is torch.bfloat16 and a.ndim > b.ndim == 0:
        b = b.bfloat16()  # so that a matrix gets the same bits alone and in a stack
    return _away_from_poles(torch.div, a, b) if _has_tensor(a, b) else ieee.div(a, b)


def pow(a: Value, b: Value) -> Value:
    return _away_from_poles(operator.pow, a, b) if _has_tensor(a, b) else ieee.pow(a, b)


def mod(a: Value, b: Value) -> Value:
    return a % b if _has_tensor(a, b) else ieee.mod(a, b)


def floordiv(a: Value, b: Value) -> Value:
    return a // b if _has_tensor(a, b) else ieee.floordiv(a, b)


def atan2(y: Value, x: Value) -> Value:
    if not _has_tensor(y, x):
        return ieee.atan2(y, x)
    y, x = _tensors(y, x)
    return torch.atan2(y.to(x.device) if x.ndim else y, x.to(y.device) if y.ndim else x)


def minimum(a: Value, b: Value) -> Value:
    return torch.minimum(*_tensors(a, b)) if _has_tensor(a, b) else ieee.minimum(a, b)


def maximum(a: Value, b: Value) -> Value:
    return torch.maximum(*_tensors(a, b)) if _has_tensor(a, b) else ieee.maximum(a, b)


def lerp(start: Value, end: Value, weight: Value) -> Value:
    return start + weight * (end - start)  # `torch.lerp` treats infinities otherwise than the kernels do


def _computed(side: Value) -> Value:
    return side() if callable(side) else side


def where(condition: Value, a: Value, b: Value) -> Value:
    """A side may be a function, which is called only if its value may be needed."""
    if not isinstance(condition, Tensor):
        return _computed(a if condition else b)
    a, b = _computed(a), _computed(b)
    if not _has_tensor(a, b):
        a = torch.full((), a, dtype=_widest(condition.device), device=condition.device)
    return torch.where(condition, *_tensors(a, b))


def sum(x: Tensor, dim: int | tuple[int, ...] | None) -> Tensor:
    """Along one axis, or over each parameter of a stack, or with None over all."""
    result = x.sum(dim, keepdim=dim is not None)
    return result if isinstance(dim, int) else result.to(_widest(x.device))


def amax(x: Tensor, dim: int | tuple[int, ...] | None) -> Tensor:
    if not x.numel():
        return sum(x, dim) - math.inf
    result = x.amax() if dim is None else x.amax(dim, keepdim=True)
    return result if isinstance(dim, int) else result.to(_widest(x.device))


triu = torch.triu


def diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1).unsqueeze(-2).clone()  # a view would change with a state that is stored in place


def diag_embed(x: Tensor) -> Tensor:
    return x.flatten(-2).diag_embed()


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    return torch.linalg.solve_triangular(a.to(dtype), b.to(dtype), upper=upper, left=left)  # type: ignore[no-any-return]


def _lined_up(x: Tensor, order: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Expands both across `dim`. A stray index takes the nearest end, as raising would harm other parameters."""
    indices = order.detach().nan_to_num().clamp(0, builtins.max(x.shape[dim] - 1, 0)).long()
    shape = list(torch.broadcast_shapes(x.narrow(dim, 0, 0).shape, indices.narrow(dim, 0, 0).shape))  # type: ignore[no-untyped-call]
    shape[dim] = -1
    return x.expand(shape), indices.expand(shape)


def take_along_dim(x: Tensor, order: Tensor, dim: int) -> Tensor:
    x, indices = _lined_up(x, order, dim)
    return x.gather(dim, indices)  # torch's own makes a pass over the expanded indices


def scatter(x: Tensor, dim: int, order: Tensor, src: Tensor) -> Tensor:
    is_filled = x.stride()[-2:] == (0, 0)  # so only one entry needs the type of `src`
    x, indices = _lined_up((x[..., :1, :1] if is_filled else x).to(src.dtype).expand_as(x), order, dim)
    return x.scatter(dim, indices, src.expand_as(indices))


def turns(count: Value) -> list[float]:
    return [float(turn) for turn in range(int(count))]


def branch(condition: Value, a: Value, b: Value) -> Value:
    """`where` on the count. The side not taken may be UNSET, and so may both if nothing needs the result."""
    if not isinstance(condition, Tensor):
        return a if condition else b
    return UNSET if a is UNSET or b is UNSET else where(condition, a, b)
