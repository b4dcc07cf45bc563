"""Compares many tensors' types, dtypes, devices, shapes and strides with what they were, in one pass in C."""

import ctypes
from array import array
from ctypes import c_char_p, c_int, c_int64, c_uint32, c_void_p, py_object
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from optdsl.runtime.backend.runner import UnavailableError
from optdsl.runtime.c import toolchain
from optdsl.runtime.c.library import address, compiled

_SOURCE = Path(__file__).with_suffix(".c")
_FIXED_WORDS = 4  # of `od_row`


class _Exchange(ctypes.Structure):
    """DLPack's `DLPackExchangeAPI`, as far as `dltensor_from_py_object_no_sync`."""

    _fields_ = (("major", c_uint32), ("minor", c_uint32), ("others", c_void_p * 4), ("view", c_void_p))


@cache
def _look() -> Any:
    """None if torch lacks the interface, or there is no compiler."""
    python = ctypes.pythonapi
    try:
        open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", python))
        exchange = _Exchange.from_address(open_capsule(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))
        if exchange.major != 1 or not exchange.view:
            return None
        from_torch = [toolchain.torch_function(f"aoti_torch_get_storage_{name}") for name in ("size", "offset")]
        if not all(from_torch):
            return None
        handle = _handle_offset()
        library = compiled(_SOURCE.read_text(encoding="utf-8"), (), toolchain.find_compiler())
    except (AttributeError, OSError, ValueError, UnavailableError):
        return None
    from_python = (ctypes.cast(python[name], c_void_p) for name in ("PyList_GetItem", "PyObject_Type", "Py_DecRef"))
    holding_the_lock = ctypes.PYFUNCTYPE(c_int, c_void_p, py_object, c_int64, c_void_p, c_int64, c_void_p, c_int)
    return partial(
        holding_the_lock(("od_look", library)), (c_void_p * 7)(exchange.view, *from_python, *from_torch, handle)
    )


def _handle_offset() -> int:
    """Where a tensor's Python object keeps its `at::Tensor`, which is one pointer. ValueError if it is not found."""
    probe = torch.empty(0, device="cpu")
    words = (c_void_p * 2).from_address(id(probe) + object.__basicsize__)
    return object.__basicsize__ + ctypes.sizeof(c_void_p) * list(words).index(probe._cdata)


class Snapshot:
    """The types, dtypes, devices, shapes and strides of a list of tensors, without the tensors themselves.

    DLPack does not show a pending negation or conjugation, so neither does this.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._count = len(tensors)
        self._words = _FIXED_WORDS + 2 * max(map(torch.Tensor.dim, tensors))
        self._rows = array("q", [0]) * (self._count * self._words)

    @classmethod
    def take(cls, tensors: list[torch.Tensor], addresses: "array[int]") -> "Snapshot | None":
        """None if that cannot be done here, or does not find the plain tensors at their `addresses`."""
        if not tensors or _look() is None:
            return None
        snapshot = cls(tensors)
        return snapshot if snapshot._run(tensors, is_taking=True) == addresses else None

    def addresses(self, tensors: list[torch.Tensor]) -> "array[int] | None":
        """Where the tensors are now, or None if anything else about them differs or their storage has shrunk."""
        return self._run(tensors, is_taking=False) if len(tensors) == self._count else None

    def _run(self, tensors: list[torch.Tensor], is_taking: bool) -> "array[int] | None":
        found = array("q", [0]) * self._count
        try:
            is_same = _look()(tensors, self._count, address(self._rows), 8 * self._words, address(found), is_taking)
        except (BufferError, RuntimeError):  # one that DLPack cannot describe, such as a sparse one
            return None
        return found if is_same else None
