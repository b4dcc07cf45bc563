"""Loading a checkpoint into an optimizer that may not check it, so that a refusal changes nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from optdsl.optim.wrapper._delegate import StateDict
from optdsl.runtime.state_dicts import check_numbering, check_order

# Adafactor's state, whose keys and shapes depend on the parameter's rank.
_FACTORED_KEYS = ("row_var", "col_var", "variance")


@dataclass(frozen=True)
class SavedParameter:
    """A live parameter beside its entry in a checkpoint."""

    param: Tensor
    label: str
    entry: Mapping[str, Any]


def match_groups(groups: Sequence[dict[str, Any]], state_dict: StateDict) -> list[list[SavedParameter]]:
    """Pair parameters with their entries by position, as torch does."""
    for key in ("state", "param_groups"):
        if key not in state_dict:
            raise ValueError(f"the checkpoint has no {key!r}")
    saved_groups = state_dict["param_groups"]
    if len(saved_groups) != len(groups):
        raise ValueError(f"the checkpoint has {len(saved_groups)} parameter groups, and the optimizer {len(groups)}")
    matched = [list(_match_group(i, groups[i], saved, state_dict["state"])) for i, saved in enumerate(saved_groups)]
    check_order(saved_groups, groups)
    return matched


def _match_group(
    index: int, group: dict[str, Any], saved: dict[str, Any], state: Mapping[Any, Any]
) -> Iterator[SavedParameter]:
    keys, params = saved.get("params", ()), group["params"]
    if len(keys) != len(params):
        raise ValueError(f"group {index} has {len(keys)} 'params' in the checkpoint, and {len(params)} here")
    names = group.get("param_names", keys)
    for param, key, name in zip(params, keys, names, strict=True):
        entry = state.get(key, {})
        if not isinstance(entry, Mapping):
            raise ValueError(f"the state of parameter {name!r} must be a dict, not {type(entry).__name__}")
        yield SavedParameter(param, f"parameter {name!r}", entry)


def check_shape(saved: SavedParameter, key: str) -> None:
    value = saved.entry[key]
    if not isinstance(value, Tensor):
        raise ValueError(f"{key!r} of {saved.label} must be a tensor, not {type(value).__name__}")
    if value.shape != saved.param.shape:
        raise ValueError(
            f"{key!r} of {saved.label} has shape {tuple(value.shape)}, and the parameter {tuple(saved.param.shape)}"
        )


def load_whole(optimizer: Optimizer, state_dict: StateDict) -> None:
    """`optimizer.load_state_dict`, with the checks and the copies that torch's own leaves out."""
    if not _loads_as_torch(optimizer):
        optimizer.load_state_dict(state_dict)
        return
    matched = match_groups(optimizer.param_groups, state_dict)
    if type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, LBFGS):
        check_numbering(state_dict)  # others may keep state that belongs to no parameter
        for saved_group in matched:
            _check_torch_state(saved_group)
    needed = [group.keys() & optimizer.defaults.keys() for group in optimizer.param_groups]
    undo = prepare_undo(optimizer)
    try:
        optimizer.load_state_dict(state_dict)
        # Only now, since loading fills in the options that older versions of torch did not save.
        for index, group in enumerate(optimizer.param_groups):
            if missing := sorted(needed[index] - group.keys()):
                raise ValueError(
                    f"group {index} of the checkpoint lacks {missing}: is it {type(optimizer).__name__}'s?"
                )
    except BaseException as error:
        undo()
        if isinstance(error, KeyError):
            raise ValueError(f"the checkpoint lacks {error}, which {type(optimizer).__name__} needs") from error
        raise
    for saved in (saved for group in matched for saved in group):
        for key, value in saved.entry.items():
            if isinstance(value, Tensor) and optimizer.state[saved.param].get(key) is value:
                optimizer.state[saved.param][key] = value.clone()


def prepare_undo(optimizer: Optimizer) -> Callable[[], None]:
    """A function that takes `optimizer` back to where it is now, after a load."""
    if _loads_as_torch(optimizer):
        # torch's load builds new containers and leaves the old ones as they were.
        containers = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        return lambda: vars(optimizer).update(containers)
    checkpoint, groups = optimizer.state_dict(), [dict(group) for group in optimizer.param_groups]

    def undo() -> None:
        optimizer.load_state_dict(checkpoint)
        # A load may keep keys that the other checkpoint brought, and makes a new tensor of a tensor `lr`.
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.clear()
            group.update(before)

    return undo


def _loads_as_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict


def _check_torch_state(group: list[SavedParameter]) -> None:
    """In torch.optim, state is scalar or shaped like its parameter, and a group's parameters have the same keys."""
    stepped = [saved for saved in group if saved.entry]
    expected = {key for saved in stepped for key in saved.entry if key not in _FACTORED_KEYS}
    for saved in stepped:
        for key in sorted(expected):
            if key not in saved.entry:
                raise ValueError(f"the state of {saved.label} lacks {key!r}")
            if isinstance(saved.entry[key], Tensor) and saved.entry[key].ndim > 0:
                check_shape(saved, key)
