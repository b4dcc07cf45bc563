"""A matrix product with the sum around it: as a new tensor, or as calls that write it to a given place."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.params.widths import multiplies_bfloat16

_SHORT_ROW = 32  # elements; products with shorter rows waste most of each of a CPU's vectors


class Product(NamedTuple):
    """`alpha * (y @ z) + beta * addend + diagonal * eye`. The compiler says whether that is symmetric."""

    y: Any
    z: Any
    alpha: Any = 1.0
    addend: Any = None
    beta: Any = 1.0
    diagonal: Any = 0.0
    symmetric: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.y.shape[:-1], self.z.shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        """A narrow product is added to a wide addend as it is summed, and so is never rounded to 16 bits."""
        dtype = torch.promote_types(self.y.dtype, self.z.dtype)
        return dtype if self.addend is None else torch.promote_types(dtype, self.addend.dtype)

    @property
    def is_plain(self) -> bool:
        """Whether one call can take it. With a factor of 0, torch would pass over a NaN in that term."""
        y, z, alpha, x, beta, diagonal, _ = self
        has_numbers = all(type(factor) is float for factor in (alpha, beta, diagonal)) and alpha != 0 and beta != 0
        fits = x is None or (x.dtype == self.dtype and x.shape == self.shape)
        return bool(has_numbers and fits and y.dtype == z.dtype and y.shape[:-2] == z.shape[:-2])

    @property
    def follows_addend(self) -> bool:
        """Whether the result should lie transposed, as its addend does."""
        x = self.addend
        return x is not None and lies_transposed(x) and x.shape[-2] >= _SHORT_ROW

    def transposed(self) -> "Product":
        return self._replace(y=self.z.mT, z=self.y.mT, addend=None if self.addend is None else self.addend.mT)


# A back end's own product of plain stacks: the call that writes it to a tensor, or None to leave it to torch.
Kernel = Callable[[Product, Tensor], Callable[[], object] | None]


def lies_transposed(matrix: Any) -> bool:
    """For a tensor, or for its stand-in in `recording.py`."""
    return bool(matrix.stride(-2) == 1 < matrix.stride(-1) if isinstance(matrix, Tensor) else matrix.is_flipped)


def may_drop_bits(device: torch.device) -> bool:
    """Whether the program allows TF32, which corrupts factors. That is only read, since other threads depend on it."""
    settings: Any = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return not torch.compiler.is_compiling() and settings.fp32_precision not in ("none", "ieee")


def _guarded_product(y: Tensor, z: Tensor) -> Tensor:
    if y.is_cpu:
        return (y.double() @ z.double()).float()
    # Most GPUs are slow in float64. TF32 holds a value's first 8 bits exactly, and 11 more of the rest.
    y_high, z_high = (x.detach().bfloat16().float() for x in (y, z))
    return y_high @ z_high + ((y - y_high) @ z + y_high @ (z - z_high))


def _working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Where torch would emulate bfloat16, float32 gives the same sums, which it also takes in float32."""
    return torch.float32 if dtype is torch.bfloat16 and not multiplies_bfloat16(device) else dtype


def multiply(product: Product, is_guarded: bool) -> Tensor:
    """Autograd can follow it. With `is_guarded`, float32 keeps its precision whatever torch allows."""
    y, z, alpha, x, beta, diagonal, _ = product
    dtype, working = product.dtype, _working_dtype(product.dtype, y.device)
    is_guarded = is_guarded and torch.promote_types(y.dtype, z.dtype) is torch.float32
    if x is None or is_guarded or not product.is_plain:
        result = (_guarded_product if is_guarded else torch.matmul)(y.to(working), z.to(working)).to(dtype)
        result = result if type(alpha) is float and alpha == 1 else alpha * result
        result = result if x is None else beta * x + result
    elif product.follows_addend:
        return multiply(product.transposed(), is_guarded).mT
    else:  # one call rounds once, and makes no temporaries
        terms = [term.to(working).flatten(0, max(x.ndim - 3, 0)) for term in (x, y, z)]
        result = (torch.addmm if x.ndim == 2 else torch.baddbmm)(*terms, beta=beta, alpha=alpha).view(x.shape).to(dtype)
    if type(diagonal) is not float or diagonal:
        result = result + diagonal * torch.eye(result.shape[-1], dtype=result.dtype, device=result.device)
    return result


def bind(product: Product, out: Tensor, kernel: Kernel | None, is_guarded: bool) -> list[Callable[[], object]]:
    """The calls that write a product to `out`, which may be its addend. As a rule they allocate nothing."""
    if lies_transposed(out):
        product, out = product.transposed(), out.mT
    y, z, alpha, x, beta, diagonal, _ = product
    is_plain = product.is_plain and out.ndim == 3 and out.dtype is product.dtype
    if is_plain and kernel and (call := kernel(product, out)):
        return [call]
    is_native = _working_dtype(y.dtype, y.device) is y.dtype and not (is_guarded and y.dtype is torch.float32)
    if not (is_plain and is_native and (y.dtype is out.dtype or _adds_to_float32(y.device))):
        return [lambda: out.copy_(multiply(product, is_guarded))]
    if y.dtype is not out.dtype:  # in some releases this form of torch's reads its addend from `out`
        calls = [] if x.data_ptr() == out.data_ptr() else [partial(out.copy_, x)]
        calls.append(partial(torch.baddbmm, out, y, z, out.dtype, beta=beta, alpha=alpha, out=out))
    elif x is None and alpha == 1:
        calls = [partial(torch.bmm, y, z, out=out)]
    else:
        beta *= x is not None
        calls = [partial(torch.baddbmm, out if x is None else x, y, z, beta=beta, alpha=alpha, out=out)]
    return [*calls, partial(out.diagonal(dim1=-2, dim2=-1).add_, diagonal)] if diagonal else [*calls]


def _adds_to_float32(device: torch.device) -> bool:
    """Whether torch adds a 16-bit product to float32 in one call. It does on NVIDIA's GPUs from Ampere on."""
    return device.type == "cuda" and not torch.version.hip and multiplies_bfloat16(device)
