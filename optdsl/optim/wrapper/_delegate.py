"""The base of optimizers whose parameter groups and state belong to other optimizers."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from optdsl.runtime import layers

_HOOK_TABLES = tuple(
    f"_optimizer_{method}_{moment}_hooks"
    for method in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
)
# As in torch, a copy has no hooks. A scheduler leaves a `step` that is bound to the original.
_NOT_COPIED = (*_HOOK_TABLES, "step", "_integrity", "_passes", "_guard")


class Delegate(layers.AtomicOptimizer):
    """An optimizer around others. It skips `Optimizer.__init__`, which would make groups and state of its own."""

    def __init__(self) -> None:
        for table in _HOOK_TABLES:
            setattr(self, table, OrderedDict())
        self._integrity = layers.Integrity(type(self).__name__)
        self._patch_step_function()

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
        """The same, for a backward pass that is about to update the weights."""
        self._before_step()

    def _refuse_graph_capture(self) -> None:
        if layers.capture.is_capturing():
            raise RuntimeError(
                f"{type(self).__name__}.step() cannot be captured in a CUDA graph: "
                "it decides on the host what each step does, and a replay would repeat one decision"
            )

    def __getstate__(self) -> dict[str, Any]:
        self._integrity.require()
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Programs also call this on a live optimizer, to replace what is a property here.
        assigned = [name for name in ("param_groups", "state") if name in state]
        vars(self).update({name: value for name, value in state.items() if name not in assigned})
        for name in assigned:
            setattr(self, name, state[name])
        if _HOOK_TABLES[0] not in vars(self):
            Delegate.__init__(self)


def parts_of(optimizer: Optimizer) -> Iterator[Optimizer]:
    """`optimizer` and all that are inside it, each before its own parts."""
    yield optimizer
    for inner in optimizer._inner() if isinstance(optimizer, Delegate) else ():
        yield from parts_of(inner)
