"""The base of optimizers whose parameter groups and state belong to other optimizers."""

from abc import abstractmethod
from collections import OrderedDict
from typing import Any

import torch

from optdsl.runtime.base import OptimizerBase

StateDict = dict[str, Any]

_HOOK_TABLES = tuple(
    f"_optimizer_{method}_{moment}_hooks"
    for method in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
)


class Delegate(OptimizerBase):
    """Hooks and pickling without `Optimizer.__init__`, which would make groups and state of its own."""

    def __init__(self) -> None:
        for table in _HOOK_TABLES:
            setattr(self, table, OrderedDict())
        self._patch_step_function()

    @abstractmethod
    def _save(self) -> StateDict:
        """The checkpoint, before hooks see it."""

    @abstractmethod
    def _load(self, state_dict: StateDict) -> None:
        """Take over the whole checkpoint, or raise and change nothing."""

    def state_dict(self) -> StateDict:
        """A checkpoint in torch's layout: `state` by parameter, and `param_groups`."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state_dict = self._save()
        for after in self._optimizer_state_dict_post_hooks.values():
            if (replacement := after(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a checkpoint. One that does not fit is a `ValueError`, and changes nothing."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            if (replacement := before(self, state_dict)) is not None:
                state_dict = replacement
        self._load(state_dict)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _refuse_graph_capture(self) -> None:
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__}.step() cannot be captured in a CUDA graph: "
                "it decides on the host what each step does, and a replay would repeat one decision"
            )

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, a copy has no hooks. A scheduler leaves a `step` here that is bound to this instance.
        return {name: value for name, value in vars(self).items() if name != "step" and name not in _HOOK_TABLES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if _HOOK_TABLES[0] not in vars(self):
            Delegate.__init__(self)
