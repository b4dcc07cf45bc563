"""The base of optimizers that wrap one other, and stand in for it."""

import textwrap
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch.optim import Optimizer

from optdsl.optim.wrapper._delegate import Delegate
from optdsl.runtime import layers


def _from_base(name: str) -> Any:
    """An attribute that lives in the base, and is looked up each time because a load replaces it."""
    return property(
        lambda self: getattr(self.base_optimizer, name),
        lambda self, value: setattr(self.base_optimizer, name, value),
    )


class Wrapper(Delegate):
    """An optimizer around `base_optimizer`, whose groups, state and other public attributes it shows as its own."""

    base_optimizer: Optimizer
    param_groups = _from_base("param_groups")
    defaults = _from_base("defaults")
    state = _from_base("state")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.base_optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base_optimizer.add_param_group(param_group)

    def __repr__(self) -> str:
        body = f"{self.extra_repr()}\nbase_optimizer={self.base_optimizer!r}"
        return f"{type(self).__name__} (\n{textwrap.indent(body, '    ')}\n)"

    def __getattr__(self, name: str) -> Any:
        # Trainers ask `hasattr(optimizer, "train")`. Private names stay behind: `_step_supports_amp_scaling` would
        # let the base skip a step that is then counted here.
        if name.startswith("_") or name == "base_optimizer" or not hasattr(self.base_optimizer, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.base_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not is_own and "base_optimizer" in vars(self) and hasattr(self.base_optimizer, name):
            setattr(self.base_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def _inner(self) -> Sequence[Optimizer]:
        return [self.base_optimizer]

    @cached_property
    def _guard(self) -> layers.EngineGuard:
        return layers.EngineGuard(type(self).__name__)
