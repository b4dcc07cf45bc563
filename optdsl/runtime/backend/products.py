"""Matrix products for generated torch code: `y @ z`, and `a * x + b * (y @ z)` as one call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Fused = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]


@cache
def _cpu_multiplies_bfloat16() -> bool:
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def _working_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """Where torch would emulate bfloat16 slowly, float32 gives the same sums, which it also takes in float32."""
    return torch.float32 if dtype is torch.bfloat16 and like.is_cpu and not _cpu_multiplies_bfloat16() else dtype


def matmul(y: Tensor, z: Tensor) -> Tensor:
    dtype = torch.promote_types(y.dtype, z.dtype)
    working = _working_dtype(dtype, y)
    return (y.to(working) @ z.to(working)).to(dtype)


def _add_one_product(x: Tensor, y: Tensor, z: Tensor, a: float, b: float) -> Tensor:
    if x.ndim == 2:
        return torch.addmm(x, y, z, beta=a, alpha=b)
    return torch.baddbmm(x.flatten(0, -3), y.flatten(0, -3), z.flatten(0, -3), beta=a, alpha=b).view(x.shape)


def add_product(a: Any, x: Tensor, b: Any, y: Tensor, z: Tensor, fused: Fused = _add_one_product) -> Tensor:
    """`a * x + b * (y @ z)`. One call rounds once, and makes no temporaries."""
    # With a factor of 0, torch would pass over a NaN in that term.
    has_numbers = all(type(factor) is float and factor != 0 for factor in (a, b))
    is_alike = x.dtype == y.dtype == z.dtype and y.shape[:-2] == z.shape[:-2] and y.ndim >= 2
    if not (has_numbers and is_alike and x.shape == (*y.shape[:-1], z.shape[-1])):
        product = matmul(y, z)
        return a * x + (product if type(b) is float and b == 1 else b * product)  # type: ignore[no-any-return]
    working = _working_dtype(x.dtype, x)
    return fused(x.to(working), y.to(working), z.to(working), a, b).to(x.dtype)


class _AddStackedProduct(torch.autograd.Function):
    """`addmm` with a rule of its own under `torch.vmap`, where torch's would split it into three operations."""

    forward = staticmethod(_add_one_product)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved: autograd records the operations of `vmap` below."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        x, y, z = (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(arguments[:3], in_dims, strict=False)
        )
        return _add_one_product(x, y, z, *arguments[3:]), 0


add_stacked_product: Fused = _AddStackedProduct.apply
