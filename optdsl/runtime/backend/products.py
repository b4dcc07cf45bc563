"""Matrix products for generated torch code: `y @ z`, and `a * x + b * (y @ z)` as one call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime import torch_private

Fused = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]
Kernel = Callable[[Tensor | None, Tensor, Tensor, float, float], Tensor | None]  # None leaves a product to torch

_KERNEL_DTYPES = (torch.bfloat16, torch.float32)
_SHORT_ROW = 32  # elements; products with shorter rows waste most of each vector

_KERNEL: ContextVar[Kernel | None] = ContextVar("kernel", default=None)
_IS_GUARDED = ContextVar("is_guarded", default=False)


@contextmanager
def offered_to(kernel: Kernel) -> Iterator[None]:
    """Offer products to a back end's kernel. They must be of plain tensors, which autograd does not follow."""
    token = _KERNEL.set(kernel)
    try:
        yield
    finally:
        _KERNEL.reset(token)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 products keep float32's precision, whatever the program allows for its model: TF32 corrupts factors.

    torch's setting is only read, since other threads depend on it.
    """
    settings: Any = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if settings.fp32_precision in ("none", "ieee"):
        yield
        return
    token = _IS_GUARDED.set(True)
    try:
        yield
    finally:
        _IS_GUARDED.reset(token)


def needs_guard(dtype: torch.dtype) -> bool:
    """Whether torch would drop bits of a product that must keep them."""
    return dtype is torch.float32 and not torch.compiler.is_compiling() and _IS_GUARDED.get()


def _guarded_product(y: Tensor, z: Tensor) -> Tensor:
    if y.is_cpu:
        return (y.double() @ z.double()).float()
    # Most GPUs are slow in float64. TF32 holds a value's first 8 bits exactly, and 11 more of the rest.
    y_high, z_high = (x.detach().bfloat16().float() for x in (y, z))
    return y_high @ z_high + ((y - y_high) @ z + y_high @ (z - z_high))


def _kernel_for(y: Tensor, z: Tensor) -> Kernel | None:
    is_alike = y.dtype is z.dtype and y.shape[:-2] == z.shape[:-2] and min(y.ndim, z.ndim) >= 2
    return _KERNEL.get() if is_alike and y.dtype in _KERNEL_DTYPES and not torch.compiler.is_compiling() else None


def cpu_features() -> dict[str, Any]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


@cache
def _cpu_multiplies_bfloat16() -> bool:
    return any(cpu_features().get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def _working_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """Where torch would emulate bfloat16 slowly, float32 gives the same sums, which it also takes in float32."""
    return torch.float32 if dtype is torch.bfloat16 and like.is_cpu and not _cpu_multiplies_bfloat16() else dtype


def matmul(y: Tensor, z: Tensor) -> Tensor:
    dtype = torch.promote_types(y.dtype, z.dtype)
    working = _working_dtype(dtype, y)
    kernel = _kernel_for(y, z) if working is dtype else None
    if kernel and (result := _on_stacks(lambda y, z: kernel(None, y, z, 0.0, 1.0), y, z)) is not None:
        return result
    if needs_guard(dtype):
        return _guarded_product(y.to(dtype), z.to(dtype))
    return (y.to(working) @ z.to(working)).to(dtype)


def _add_one_product(x: Tensor, y: Tensor, z: Tensor, a: float, b: float) -> Tensor:
    if x.stride(-2) == 1 < x.stride(-1) and x.shape[-2] >= _SHORT_ROW:  # keep a transposed `x` as it lies
        return _add_one_product(x.mT, z.mT, y.mT, a, b).mT
    if (kernel := _kernel_for(y, z)) and (result := kernel(x, y, z, a, b)) is not None:
        return result
    if x.ndim == 2:
        return torch.addmm(x, y, z, beta=a, alpha=b)
    return torch.baddbmm(x.flatten(0, -3), y.flatten(0, -3), z.flatten(0, -3), beta=a, alpha=b).view(x.shape)


def add_product(a: Any, x: Tensor, b: Any, y: Tensor, z: Tensor, fused: Fused = _add_one_product) -> Tensor:
    """`a * x + b * (y @ z)`. One call rounds once, and makes no temporaries."""
    # With a factor of 0, torch would pass over a NaN in that term.
    has_numbers = all(type(factor) is float and factor != 0 for factor in (a, b))
    is_alike = x.dtype == y.dtype == z.dtype and y.shape[:-2] == z.shape[:-2] and y.ndim >= 2
    if needs_guard(x.dtype) or not (has_numbers and is_alike and x.shape == (*y.shape[:-1], z.shape[-1])):
        product = matmul(y, z)
        return a * x + (product if type(b) is float and b == 1 else b * product)  # type: ignore[no-any-return]
    if (working := _working_dtype(x.dtype, x)) is x.dtype:
        return fused(x, y, z, a, b)
    return fused(x.to(working), y.to(working), z.to(working), a, b).to(x.dtype)


class _AddStackedProduct(torch.autograd.Function):
    """`addmm` with a rule of its own under `torch.vmap`, where torch's would split it into three operations."""

    forward = staticmethod(_add_one_product)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved: autograd records the operations of `vmap` below."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        x, y, z = _stacks(arguments[:3], in_dims, info.batch_size)
        return _add_one_product(x, y, z, *arguments[3:]), 0


def add_stacked_product(x: Tensor, y: Tensor, z: Tensor, a: float, b: float) -> Tensor:
    """Under `torch.vmap`. Going through an `autograd.Function` there takes longer than a small stack's product."""
    result = _on_stacks(lambda x, y, z: _add_one_product(x, y, z, a, b), x, y, z)
    return _AddStackedProduct.apply(x, y, z, a, b) if result is None else result  # type: ignore[no-untyped-call]


def _stacks(tensors: Sequence[Tensor], dims: Sequence[int | None], count: int) -> list[Tensor]:
    """Each tensor with the axis of `torch.vmap` first."""
    return [
        tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0) if dim else tensor
        for tensor, dim in zip(tensors, dims, strict=False)
    ]


def _on_stacks(function: Callable[..., Tensor | None], *tensors: Tensor) -> Tensor | None:
    """Calls `function` on the tensors that the innermost `torch.vmap` wraps, if any. None if either cannot do that."""
    if torch.compiler.is_compiling() or (unwrapped := torch_private.unwrap_batched(tensors)) is None:
        return None
    plain, dims, wrap = unwrapped
    if not (counts := [tensor.shape[dim] for tensor, dim in zip(plain, dims, strict=True) if dim is not None]):
        return function(*tensors)
    result = function(*_stacks(plain, dims, counts[0]))
    return None if result is None else wrap(result)
