"""Makes a change to an optimizer happen whole or not at all.

Python runs a signal's handler between any two instructions. So from a change's first store to its end the handlers
are held back, and Ctrl-C raises afterwards. An exception in that stretch cannot be undone, since the stores are in
place: the optimizer is then torn, and refuses to step or save until a load.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at 30 us a step
import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch

from optdsl.runtime import torch_private

Result = TypeVar("Result")

# Ctrl-C, and what job schedulers send to a program whose handler saves a checkpoint.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# Setting a Python handler also replaces one that C code chained before it, as `faulthandler` does. This restores it.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_NATIVE_HANDLERS = {number: ctypes.create_string_buffer(512) for number in _SIGNALS}


class TornError(RuntimeError):
    """An optimizer was used after a failure had left only a part of a step done."""


class _Changes(threading.local):
    """The changes that are under way in one thread. They nest, as a wrapper's step holds its base's."""

    def __init__(self) -> None:
        self.depth = 0
        self.stores = 0  # a count, so that each change can tell whether a store fell within it
        self.handlers: dict[int, Any] | None = None  # the signal handlers that are being held back
        self.arrived: dict[int, Any] = {}  # the frame that each signal interrupted


_changes = _Changes()


class Integrity:
    """Whether one optimizer's weights and state are those of a whole number of steps."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._failure: str | None = None

    def require(self) -> None:
        if self._failure is not None:
            raise TornError(
                f"{self._name}: an earlier update failed half-way ({self._failure}), so only some of the weights and "
                "state have moved. Load the model and the optimizer from a checkpoint to go on; "
                "torch.distributed.checkpoint needs a new optimizer for that"
            )

    def change(self, action: Callable[[], Result], *, no_grad: bool = False) -> Result:
        """Run `action`, which calls `begin_storing` before it first writes to a weight or to state."""
        self.require()
        return self._run(action, no_grad)

    def replace(self, load: Callable[[], None]) -> None:
        """Run `load`, which calls `hold_signals` before it replaces all state. That mends a torn optimizer."""

        def load_and_mend() -> None:
            load()
            self._failure = None

        self._run(load_and_mend)

    def _run(self, action: Callable[[], Result], no_grad: bool = False) -> Result:
        # Not a context manager: Ctrl-C could strike on the way into `__exit__`, and `depth` would stay raised.
        depth, stores, grad_mode = _changes.depth, _changes.stores, torch.is_grad_enabled()
        try:
            _changes.depth = depth + 1
            torch_private.set_grad_enabled(grad_mode and not no_grad)
            result = action()
            torch_private.set_grad_enabled(grad_mode)
            return result
        except BaseException as error:
            torch_private.set_grad_enabled(grad_mode)  # Ctrl-C may also have kept a `torch.no_grad` from exiting
            if _changes.stores != stores:
                self._failure = f"{type(error).__name__}: {error}"
            raise
        finally:
            _changes.depth = depth
            if depth == 0 and _changes.handlers is not None:
                _release_signals()


def apart(closure: Callable[[], Result]) -> Callable[[], Result]:
    """A user's closure, whose steps of other optimizers do not count as stores of the change that calls it."""

    def call() -> Result:
        stores = _changes.stores
        try:
            return closure()
        finally:
            _changes.stores = stores

    return call


def outside_inference_mode() -> AbstractContextManager[Any]:
    """A context for making tensors that later steps write to, which inference mode would forbid.

    torch's own manager is entered only if it must be. If Ctrl-C keeps it from exiting, it turns gradients off again
    when the traceback is dropped, which is too late for `Integrity` to undo.
    """
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def begin_storing() -> None:
    hold_signals()
    _changes.stores += 1


def hold_signals() -> None:
    """Hold signals back until the outermost change ends. Handlers run only in the main thread, so others need not."""
    if _changes.handlers is None and _changes.depth and threading.current_thread() is threading.main_thread():
        _changes.handlers = handlers = {}
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                _sigaction(number, None, _NATIVE_HANDLERS[number])
                handlers[number] = handler
                signal.signal(number, _changes.arrived.__setitem__)


def _release_signals() -> None:
    handlers, arrived = _changes.handlers or {}, _changes.arrived
    _changes.handlers, _changes.arrived = None, {}
    for number, handler in reversed(handlers.items()):  # Ctrl-C last, so that it cannot cut this loop short
        signal.signal(number, handler)
        _sigaction(number, _NATIVE_HANDLERS[number], None)
    if arrived:
        with ExitStack() as pending:  # so that Ctrl-C cannot keep a handler that saves a checkpoint from running
            for number, frame in reversed(arrived.items()):
                pending.callback(handlers[number], number, frame)
