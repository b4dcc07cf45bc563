"""Finds the functions of torch's C interface that the kernels call."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_NAMES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


@cache
def _library() -> ctypes.CDLL | None:
    """Load torch's CPU library. A distribution may keep it outside the package, where the loader finds it by name."""
    inside = Path(torch.__file__).parent / "lib"
    for place in (*(str(inside / name) for name in _NAMES), *_NAMES):
        with suppress(OSError):
            return ctypes.CDLL(place)
    return None


@cache
def function(*names: str) -> int:
    """The address of a function that has one of these names, or 0."""
    for name in names if (library := _library()) else ():
        with suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0  # type: ignore[index]
    return 0


def parallel_entry() -> int:
    """The address of the function that threads.h declares as `od_parallel_for`, or 0."""
    return function("torch_parallel_for")
