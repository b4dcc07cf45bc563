"""The base of optimizers whose parameter groups and state belong to other optimizers."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from torch.optim import Optimizer

from optdsl.runtime import layers

# A scheduler leaves a `step` that is bound to the original.
_NOT_COPIED = ("step", "_integrity", "_passes", "_guard", "_step_hooks")


class _Blank(Optimizer):
    """An optimizer without parameters, which shows what torch's constructor sets up."""


@cache
def _hook_tables() -> list[str]:
    """The attributes in which torch keeps an optimizer's hooks."""
    return [name for name, value in vars(_Blank([{"params": []}], {})).items() if type(value) is OrderedDict]


class Delegate(layers.AtomicOptimizer):
    """An optimizer around others. It skips `Optimizer.__init__`, which would make groups and state of its own."""

    def __init__(self) -> None:
        for table in _hook_tables():
            setattr(self, table, OrderedDict())
        self._integrity = layers.Integrity(type(self).__name__)
        cls: Any = type(self)
        if not getattr(cls.step, "hooked", False):  # as torch's constructor does, so that hooks run around the step
            cls.step = self.profile_hook_step(cls.step)
            cls.step.hooked = True

    @abstractmethod
    def _inner(self) -> Sequence[Optimizer]:
        """The optimizers directly inside this one."""

    @abstractmethod
    def _before_step(self) -> object:
        """Raise if a step cannot be taken now, and do what must precede it. It may be called twice for one step."""

    @abstractmethod
    def _check_engine(self) -> None:
        """The part of `_before_step` that refuses what FSDP1 or DeepSpeed would make wrong. It needs no groups."""

    def _before_backward(self) -> None:
        """Do what `_before_step` does, for a backward pass that is about to update the weights."""
        self._before_step()

    def _refuse_graph_capture(self) -> None:
        if layers.capture.is_capturing():
            raise RuntimeError(
                f"{type(self).__name__}.step() cannot be captured in a CUDA graph: "
                "it decides on the host what each step does, and a replay would repeat one decision"
            )

    def __getstate__(self) -> dict[str, Any]:
        self._integrity.require()
        left_out = (*_NOT_COPIED, *_hook_tables())  # as in torch, a copy has no hooks
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Programs also call this on a live optimizer, to replace what is a property here.
        assigned = [name for name in ("param_groups", "state") if name in state]
        vars(self).update({name: value for name, value in state.items() if name not in assigned})
        for name in assigned:
            setattr(self, name, state[name])
        if "_integrity" not in vars(self):
            Delegate.__init__(self)


def parts_of(optimizer: Optimizer) -> Iterator[Optimizer]:
    """`optimizer` and all that are inside it, each before its own parts."""
    yield optimizer
    for inner in optimizer._inner() if isinstance(optimizer, Delegate) else ():
        yield from parts_of(inner)


def step_with(optimizer: Any, loss: Any) -> None:
    """Step an optimizer, with the loss if it takes one. Those of torch, and users' subclasses, may lack the keyword."""
    optimizer.step(**({"loss": loss} if getattr(optimizer, "takes_loss", False) else {}))
