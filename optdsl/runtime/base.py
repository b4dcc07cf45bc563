"""The abstract base of every optimizer in optdsl."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch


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
