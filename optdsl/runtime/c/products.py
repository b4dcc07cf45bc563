"""Takes matrix products in products.c, which copies no addend and computes half of a symmetric result."""

import ctypes
import struct
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backend.products import cpu_features
from optdsl.runtime.backend.runner import UnavailableError
from optdsl.runtime.c import forks, torch_library
from optdsl.runtime.c.library import compiled

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-mavx512f", "-mavx512bw", "-mavx512bf16")
_ARGUMENTS = struct.Struct("21q2d")  # `product` there
_LINES, _WORDS_BYTES, _ALIGNMENT = 32, 128, 64

# Limits are on one matrix, so that it takes the same way alone and in a stack.
_FEWEST_MULTIPLICATIONS = 1 << 12
_LONGEST_INNER = 4096  # two panels should fit in the L2 cache
_LARGEST_SMALLER_OPERAND = 1 << 22  # and the operand that is read many times in the L3 cache
_WORTH_THREADS = 1 << 19  # multiplications


def add_product(x: Tensor | None, y: Tensor, z: Tensor, a: float, b: float) -> Tensor | None:
    """`a * x + b * (y @ z)`, or None where torch's product is the better one."""
    rows, inner, cols = *y.shape[-2:], z.shape[-1]
    is_small = rows * inner * cols <= _FEWEST_MULTIPLICATIONS or min(rows, inner, cols) == 1
    is_large = inner > _LONGEST_INNER or inner * min(rows, cols) > _LARGEST_SMALLER_OPERAND
    if is_small or is_large or inner != z.shape[-2] or (function := load(y.dtype)) is None:
        return None
    return _call(function, x, y, z, a, b)


@cache
def load(dtype: torch.dtype) -> Any:
    """The compiled product. None without a compiler or the instructions, and with AMX, where torch is faster."""
    features = cpu_features()
    if not features.get("avx512_bf16") or features.get("amx_bf16"):
        return None
    try:
        flags = (*_FLAGS, f"-DOD_WIDE={int(dtype is torch.float32)}")
        library = compiled(_SOURCE.read_text(encoding="utf-8"), flags)
    except (OSError, UnavailableError):
        return None
    function = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(("od_add_product", library))
    return function if _passes_self_check(function, dtype) else None


def _passes_self_check(function: Any, dtype: torch.dtype) -> bool:
    """Whether the product is right on small whole numbers, whose sums are exact."""
    x, y, z = (torch.arange(3 * 37 * 37, device="cpu") ** 2 % 101 % 3 - 1).view(3, 37, 37).to(dtype)
    return all(
        torch.equal(_call(function, x, y, right, 2.0, -1.0), 2 * x - (y[:, :, None] * right).sum(1))
        for right in (z, y.mT)
    )


def _in_lines(stack: Tensor) -> Tensor:
    return stack if 1 in stack.stride()[1:] else stack.contiguous()


def _call(function: Any, x: Tensor | None, y: Tensor, z: Tensor, a: float, b: float) -> Tensor:
    *lead, rows, inner = y.shape
    cols = z.shape[-1]
    y, z = _in_lines(y.reshape(-1, rows, inner)), _in_lines(z.reshape(-1, inner, cols)).mT
    if x is not None:
        x = (x if x.stride(-1) == 1 else x.contiguous()).reshape(-1, rows, cols)
    count, parallel = y.shape[0], torch_library.parallel_entry()
    is_alone = forks.is_forked() or not parallel or count * rows * inner * cols < _WORTH_THREADS
    threads = 1 if is_alone else torch.get_num_threads()
    # Threads take whole matrices if that leaves few of them idle, or if one matrix is too little to share.
    is_even = 4 * (-count % threads) <= count
    teams = min(threads, count) if is_even or rows * inner * cols < threads * _WORTH_THREADS else 1
    panels = -(-rows // _LINES) + -(-cols // _LINES)
    room = y.new_empty(teams * panels * -(-inner * y.itemsize // 4) * _WORDS_BYTES + _ALIGNMENT, dtype=torch.uint8)
    result = y.new_empty((*lead, rows, cols))
    addend = (0, 0, 0, 0) if x is None else (x.data_ptr(), *x.stride())
    operands = (*addend, y.data_ptr(), *y.stride(), z.data_ptr(), *z.stride())
    places = (result.data_ptr(), room.data_ptr() + -room.data_ptr() % _ALIGNMENT, parallel)
    function(_ARGUMENTS.pack(*operands, *places, count, rows, cols, inner, threads, teams, a, b))
    return result
