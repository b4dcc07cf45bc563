"""Compares many tensors' types, dtypes, devices, shapes and strides with what they were, in one pass in C."""

import ctypes
from array import array
from ctypes import c_int, c_int64, c_void_p, py_object
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from optdsl.runtime import torch_private
from optdsl.runtime.backend.runner import UnavailableError
from optdsl.runtime.c import torch_library
from optdsl.runtime.c.library import address, compiled

_SOURCE = Path(__file__).with_suffix(".c")
# The C code reads torch's objects from memory, so it runs only on releases that the test suite has run on.
TESTED_RELEASES = ("2.11", "2.13")
_FIXED_WORDS = 10  # of `od_row`

# `od_functions`, in its order.
_FROM_PYTHON = ("PyList_GetItem", "PyObject_Type", "Py_DecRef")
_STABLE = ("dtype", "device_type", "device_index", "layout", "dim", "sizes", "strides", "data_ptr")
_FROM_TORCH = (
    *((f"aoti_torch_get_{name}",) for name in (*_STABLE, "storage_size", "storage_offset")),
    # The stable interface lacks these two, so they have their C++ names: Itanium's and Microsoft's.
    *(
        (f"_ZN2at6native{len(name)}{name}ERKNS_6TensorE", f"?{name}@native@at@@YA_NAEBVTensor@2@@Z")
        for name in ("is_neg", "is_conj")
    ),
)


@cache
def _look() -> Any:
    """`od_look`, or None for another release of torch, if torch lacks a function, or if there is no compiler."""
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_RELEASES:
        return None
    try:
        from_python = [ctypes.cast(ctypes.pythonapi[name], c_void_p).value for name in _FROM_PYTHON]
        from_torch = [torch_library.function(*names) for names in _FROM_TORCH]
        if not all(from_torch) or ctypes.sizeof(c_void_p) != 8:
            return None
        functions: tuple[Any, ...] = (*from_python, *from_torch, _handle_offset())
        library = compiled(_SOURCE.read_text(encoding="utf-8"), ())
    except (AttributeError, OSError, ValueError, UnavailableError):
        return None
    holding_the_lock = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int64, c_void_p, c_int64, c_void_p, py_object, c_int)
    return partial(holding_the_lock(("od_look", library)), (c_void_p * len(functions))(*functions))


def _handle_offset() -> int:
    """Where a tensor's Python object keeps its `at::Tensor`, which is one pointer. ValueError if it is not found."""
    probe = torch.empty(0, device="cpu")
    words = (c_void_p * 2).from_address(id(probe) + object.__basicsize__)
    return object.__basicsize__ + ctypes.sizeof(c_void_p) * list(words).index(torch_private.implementation_of(probe))


class Snapshot:
    """The types, dtypes, devices, shapes and strides of a list of tensors, without the tensors themselves.

    A tensor with a pending negation or conjugation never matches.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._count = count = len(tensors)
        words = _FIXED_WORDS + 2 * max(map(torch.Tensor.dim, tensors))
        self._rows, self._found = array("q", [0]) * (count * words), array("q", [0]) * count
        self._rows[0::words] = array("q", map(id, map(type, tensors)))
        self._rows[1::words] = array("q", map(torch.Tensor.element_size, tensors))
        self._look = partial(_look(), count, address(self._rows), 8 * words, address(self._found))

    @classmethod
    def take(cls, tensors: list[torch.Tensor], addresses: "array[int]") -> "Snapshot | None":
        """Take a snapshot.

        None if that cannot be done here, or if the C code finds other addresses than `addresses`.
        """
        if not tensors or _look() is None:
            return None
        snapshot = cls(tensors)
        return snapshot if snapshot._look(tensors, True) and snapshot._found == addresses else None

    def addresses(self, tensors: list[torch.Tensor]) -> "array[int] | None":
        """Where the tensors are now, or None if anything else about them differs or their storage has shrunk."""
        return self._found[:] if len(tensors) == self._count and self._look(tensors, False) else None
