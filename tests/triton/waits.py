"""Finds the operations with which a host would wait for a GPU. Meta tensors stand in for its tensors."""

import contextlib
import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def _place(function):
    *_, frame = (
        each for each in traceback.extract_stack() if "/torch/" not in each.filename and each.filename != __file__
    )
    return f"{function} at {frame.filename}:{frame.lineno}"


class _Operations(TorchDispatchMode):
    """Some would take a number from a CPU tensor without a copy. `where` and others do not, so none is let through."""

    def __init__(self, found):
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)}
        if len(devices) > 1 and not (function is aten.copy_.default and args[2:] == (True,)):
            self._found.add(_place(function))
        return result


class _Constructors(TorchFunctionMode):
    """These copy Python's numbers to a GPU, but skip the copy for a meta tensor."""

    def __init__(self, found):
        super().__init__()
        self._found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        makes_tensor = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if makes_tensor and result.is_meta and not isinstance(args[-1], torch.Tensor):
            self._found.add(_place(function.__name__))
        return result


@contextlib.contextmanager
def blocking_copies():
    """Yields a set that fills with their places. The other kind of wait, reading a value, is an error on meta."""
    found = set()
    with _Operations(found), _Constructors(found):
        yield found
