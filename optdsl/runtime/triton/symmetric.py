"""Symmetric products in 16 bits. Only the tiles on and below the diagonal are computed, and each is stored twice."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from optdsl.runtime.backend import capture
from optdsl.runtime.backend.products import Product
from optdsl.runtime.backend.runner import Call
from optdsl.runtime.triton.jit import INTERPRETED, helper, kernel


class Tiles(NamedTuple):
    """A program's square of the result, its step along the inner axis, and the options of its launch."""

    side: int
    depth: int
    warps: int
    stages: int


# The first was good for every shape that was timed on an H100. AMD's 64 KiB of shared memory hold two stages.
TILES = {"nvidia": Tiles(128, 64, 4, 3), "amd": Tiles(128, 64, 4, 2)}


@helper
def _load(
    start, first, at, side, depth, SIDE: tl.constexpr, DEPTH: tl.constexpr, FLIPPED: tl.constexpr, EVEN: tl.constexpr
):
    """A tile of a matrix that lies as `side` by `depth`, or FLIPPED as `depth` by `side`."""
    i, k = first + tl.arange(0, SIDE)[:, None], at + tl.arange(0, DEPTH)[None, :]
    places = start + (k * side + i if FLIPPED else i * depth + k)
    return tl.load(places) if EVEN else tl.load(places, (i < side) & (k < depth), 0.0)


@kernel
def symmetric_product(
    y, z, addend, out, y_pitch, z_pitch, addend_pitch, out_pitch, alpha, beta, diagonal, side, depth,
    SIDE: tl.constexpr, DEPTH: tl.constexpr, Y_FLIPPED: tl.constexpr, Z_FLIPPED: tl.constexpr, EVEN: tl.constexpr,
    ADDS: tl.constexpr,
):  # fmt: skip
    # Count through the lower triangle, so that no program is launched only to return.
    across = (side + SIDE - 1) // SIDE
    each = across * (across + 1) // 2
    matrix, tile = (tl.program_id(0) // each).to(tl.int64), tl.program_id(0) % each
    down = ((tl.sqrt_rn(8.0 * tile + 1.0) - 1.0) * 0.5).to(tl.int32)
    row, col = down * SIDE, (tile - down * (down + 1) // 2) * SIDE
    total = tl.full((SIDE, SIDE), 0.0, tl.float32)
    for at in range(0, depth, DEPTH):
        left = _load(y + matrix * y_pitch, row, at, side, depth, SIDE, DEPTH, Y_FLIPPED, EVEN)
        right = _load(z + matrix * z_pitch, col, at, side, depth, SIDE, DEPTH, Z_FLIPPED, EVEN)
        total = tl.dot(left, right.T, total)
    i, j = row + tl.arange(0, SIDE)[:, None], col + tl.arange(0, SIDE)[None, :]
    inside = None if EVEN else (i < side) & (j < side)
    total = total * alpha + tl.where(i == j, diagonal, 0.0)
    if ADDS:
        total += beta * tl.load(addend + matrix * addend_pitch + i * side + j, inside).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    tl.store(out + matrix * out_pitch + i * side + j, result, inside)
    if col != row:
        tl.store(out + matrix * out_pitch + j.T * side + i.T, result.T, None if EVEN else ((j < side).T & (i < side).T))


_checked: dict[tuple[Any, ...], Any] = {}  # each compiled kernel that has passed its check, or else None


def bind(product: Product, out: Tensor) -> Call | None:
    """The launch that writes a product to `out`, or None where torch's product must do."""
    if not (product.symmetric and _has_kernel(out) and (arguments := _arguments(product, out))):
        return None
    # What Triton compiles a kernel for, since it specialises on the integers that 16 divides.
    integers = (*arguments[4:8], *arguments[11:13])
    key = out.device, out.dtype, *arguments[13:], *(n % 16 == 0 for n in integers)
    if key not in _checked and not capture.is_capturing(out.device):
        _checked[key] = _check(product, out)
    compiled = _checked.get(key)
    return None if compiled is None else partial(compiled[_grid(out)], *arguments)


def _has_kernel(out: Tensor) -> bool:
    """The interpreter has no products in bfloat16."""
    return out.dtype is torch.float16 if INTERPRETED else out.is_cuda and out.dtype.itemsize == 2


def _tiles() -> Tiles:
    return TILES["amd" if torch.version.hip else "nvidia"]


def _grid(out: Tensor) -> tuple[int, int, int]:
    across = -(-out.shape[-1] // _tiles().side)
    return len(out) * across * (across + 1) // 2, 1, 1


def _arguments(product: Product, out: Tensor) -> tuple[Any, ...]:
    """The kernel's arguments, or () if it cannot reach these tensors."""
    (_, side, depth), tiles = product.y.shape, _tiles()
    tensors = product.y, product.z.mT, out if product.addend is None else product.addend, out
    flips = [not tensor[0].is_contiguous() for tensor in tensors]
    are_dense = all((x.mT if flip else x)[0].is_contiguous() for x, flip in zip(tensors, flips, strict=True))
    pitches = [tensor.stride(0) for tensor in tensors]
    are_usual = min(side, depth, *pitches) > 1 and max(pitches) + tiles.side * max(side, depth) < 2**31
    if not (are_dense and are_usual) or any(tensor.data_ptr() % 16 for tensor in tensors):
        return ()
    is_even = side % tiles.side == depth % tiles.depth == 0
    numbers = product.alpha, product.beta, product.diagonal, side, depth
    return *tensors, *pitches, *numbers, tiles.side, tiles.depth, *flips[:2], is_even, product.addend is not None


def compile_for(arguments: tuple[Any, ...]) -> Any:
    """What `[grid](*arguments)` launches, with no search for the compiled kernel."""
    options = {"num_warps": _tiles().warps, "num_stages": _tiles().stages}
    return symmetric_product if INTERPRETED else symmetric_product.run(*arguments, grid=(1,), warmup=True, **options)


def _check(product: Product, out: Tensor) -> Any:
    """Compile the kernel for a product, and try it on small whole numbers, whose sums are exact."""
    real = _arguments(product, out)
    side, depth = (tile + (size % tile or tile) for size, tile in zip(real[11:13], real[13:15], strict=True))
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(-1, 2, (2, side, depth), generator=generator, dtype=torch.float64, device="cpu")
    z, addend = y * (torch.arange(depth, device="cpu") % 3 - 1), (y @ y.mT).sign()
    expected = 2 * (y @ z.mT) - addend * real[-1] + 3 * torch.eye(side, device="cpu")
    tensors = []
    for value, pitch, is_flipped in zip(
        (y, z, addend, 0 * addend), real[4:8], (*real[15:17], False, False), strict=True
    ):
        strides = (-(-value[0].numel() // 16) * 16 + pitch % 16, *((1, side) if is_flipped else (value.shape[2], 1)))
        tensors.append(torch.empty_strided(value.shape, strides, dtype=out.dtype, device=out.device).copy_(value))
    trial = _arguments(Product(tensors[0], tensors[1].mT, 2.0, tensors[2] if real[-1] else None, -1.0, 3.0), tensors[3])
    try:
        compiled = compile_for(real)
        compiled[_grid(tensors[3])](*trial)
        fault = "" if torch.equal(tensors[3].cpu(), expected.to(out.dtype)) else "it failed its self-check"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    if fault:
        warnings.warn(
            f"optdsl: the kernel for symmetric products cannot run ({fault}). Using torch's.", RuntimeWarning, 2
        )
    return None if fault else compiled
