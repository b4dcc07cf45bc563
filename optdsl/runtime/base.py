"""The abstract bases of optdsl's optimizers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from optdsl.runtime import torch_private
from optdsl.runtime.commit import Integrity

StateDict = dict[str, Any]
Regrouped = Callable[[Any, StateDict], AbstractContextManager[None]]

_unhooked = WeakKeyDictionary[Any, Any]()  # the function within each class's `step`


def hooks_of(register: Callable[[Any], Any]) -> dict[int, Any]:
    """The live table in which one of torch's `register_*_hook` functions keeps its hooks."""
    with register(lambda *arguments: None) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


# Found once: Ctrl-C within `hooks_of` would leave its hook behind, for every optimizer.
_GLOBAL_HOOKS = hooks_of(register_optimizer_step_pre_hook), hooks_of(register_optimizer_step_post_hook)


class OptimizerBase(torch.optim.Optimizer, ABC):
    """A `torch.optim.Optimizer` whose subclasses must define `step` and may add to their `repr`."""

    @abstractmethod
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters once, and return what `closure` returned."""

    def extra_repr(self) -> str:
        """Text that `repr` shows above the parameter groups."""
        return ""

    def __repr__(self) -> str:
        heading, _, groups = super().__repr__().partition("\n")
        return "\n".join(part for part in (heading, self.extra_repr(), groups) if part)


class AtomicOptimizer(OptimizerBase):
    """An optimizer that loads whole or not at all, and does not save a torn step. It runs torch's hooks for both."""

    _integrity: Integrity  # a subclass makes it, and passes each of its steps through it
    _regrouped: Regrouped | None = None  # see `layers.allow_regrouping`

    @abstractmethod
    def _make_state_dict(self) -> StateDict:
        """The checkpoint, before hooks see it."""

    @abstractmethod
    def _take_state_dict(self, state_dict: StateDict) -> None:
        """Take over the whole checkpoint, or raise and change nothing."""

    @functools.cached_property
    def _step_hooks(self) -> list[Any]:
        """The live tables of all hooks that torch runs around this optimizer's step."""
        return [hooks_of(self.register_step_pre_hook), hooks_of(self.register_step_post_hook), *_GLOBAL_HOOKS]

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `step` for hooks and the profiler.

        torch's wrapper takes up to 0.1 ms, so it runs only while there is a hook or a profiler.
        """
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "AtomicOptimizer", /, *args: Any, **keywords: Any) -> Any:
            # A closure may register a hook, and a compiled step would keep the branch that it first took.
            may_get_hooks = args or "closure" in keywords or torch.compiler.is_compiling()
            is_observed = may_get_hooks or any(self._step_hooks) or torch_private.is_profiling()
            return (observed if is_observed else func)(self, *args, **keywords)

        _unhooked[step] = func
        return step

    def _steps_only_by(self, function: Callable[..., Any]) -> bool:
        """Whether `step` is this function, with no hook, override or wrapper around it."""
        return _unhooked.get(getattr(self.step, "__func__", function)) is function and not any(self._step_hooks)

    def state_dict(self) -> StateDict:
        """A checkpoint in torch's layout: `state` by parameter, and `param_groups`."""
        self._integrity.require()
        for before in hooks_of(self.register_state_dict_pre_hook).values():
            before(self)
        saved = self._make_state_dict()
        for after in hooks_of(self.register_state_dict_post_hook).values():
            saved = result if (result := after(self, saved)) is not None else saved
        return saved

    @torch_private.disable_dynamo
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a checkpoint. One that does not fit is a `ValueError`, and changes nothing."""
        state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
        for before in hooks_of(self.register_load_state_dict_pre_hook).values():
            state_dict = result if (result := before(self, state_dict)) is not None else state_dict
        self._integrity.replace(lambda: self._take_regrouped(state_dict))
        for after in hooks_of(self.register_load_state_dict_post_hook).values():
            after(self)

    def _take_regrouped(self, state_dict: StateDict) -> None:
        inner: Any = self
        while hasattr(inner, "base_optimizer"):  # a wrapper compares the groups before its base loads
            inner = inner.base_optimizer
        regrouped = getattr(inner, "_regrouped", None)
        with regrouped(inner, state_dict) if regrouped else nullcontext():
            self._take_state_dict(state_dict)
