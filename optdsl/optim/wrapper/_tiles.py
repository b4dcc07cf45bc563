"""Elementwise work in pieces: temporaries stay small, and a chain of operations finds its operands in the cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from optdsl.optim.wrapper._shards import local

# Two fit the L2 caches of two cores. Smaller ones gain nothing: each operation makes the threads wait for each other.
CPU_TILE = 1 << 18
# Large enough to hide the cost of a launch.
ACCELERATOR_TILE = 1 << 24

# How many of fp32's mantissa bits each 16-bit type lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_QUIET_NAN_BITS = 0x7FC00000


def tiles(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching real views of the local elements of tensors of one shape. Call it with gradients disabled."""
    parts = [local(tensor) for tensor in tensors]
    parts = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
    first = parts[0]
    size = CPU_TILE if first.is_cpu else ACCELERATOR_TILE
    # A subclass that we do not know may not support views.
    if first.numel() <= size or type(first) not in (Tensor, torch.nn.Parameter):
        if first.numel():
            yield tuple(parts)
        return
    memory_order = sorted(range(first.ndim), key=first.stride, reverse=True)
    parts = [part.permute(memory_order) for part in parts]
    if all(part.is_contiguous() for part in parts):
        parts = [part.view(-1) for part in parts]
    rows = max(1, size // parts[0][0].numel())
    yield from zip(*(torch.split(part, rows) for part in parts), strict=True)


def widen(tile: Tensor) -> Tensor:
    """An fp32 copy of a 16-bit tile, and any other tile itself."""
    return tile.float() if tile.dtype in DROPPED_BITS else tile


def sum_dtype(device: torch.device) -> torch.dtype:
    """The widest float that `device` has."""
    return torch.float32 if device.type == "mps" else torch.float64


def round_with_noise(values: Tensor, dtype: torch.dtype, noise: Tensor | int) -> Tensor:
    """Round fp32 `values`, in place, to numbers that `dtype` holds: unbiased if `noise` is uniform over 16 bits."""
    dropped = DROPPED_BITS[dtype]
    # Without the clamp, a NaN with every bit set would carry into the sign and become zero.
    bits = values.view(torch.int32).clamp_(max=_QUIET_NAN_BITS)
    bits.add_(noise if dropped == 16 else noise >> (16 - dropped)).bitwise_and_(-1 << dropped)
    return values


class Noise:
    """Random 16-bit integers that depend only on a seed and a position, so that replicas and resumed runs agree."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._drawn: dict[tuple[torch.device, int], Tensor] = {}

    def like(self, tile: Tensor) -> Tensor:
        # Drawing costs more than the rest of a synchronisation, so tiles of one size share their numbers.
        key = (tile.device, tile.numel())
        if key not in self._drawn:
            generator = torch.Generator(tile.device).manual_seed(self._seed)
            self._drawn[key] = torch.randint(
                1 << 16, (tile.numel(),), generator=generator, dtype=torch.int32, device=tile.device
            )
        return self._drawn[key].view(tile.shape)
