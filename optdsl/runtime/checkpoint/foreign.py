"""Loads a checkpoint into any optimizer, whole or not at all. torch's own load checks little, and aliases its input."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import LBFGS, Optimizer

from optdsl.runtime.checkpoint import outline
from optdsl.runtime.commit import TornError, outside_inference_mode
from optdsl.runtime.params.dtensor import Sharding

# torch keeps these for some ranks of parameter only, and with other shapes than the parameter's.
_FACTORED_KEYS = ("row_var", "col_var", "variance")


class SavedParameter(NamedTuple):
    """A live parameter beside its entry in a checkpoint."""

    param: torch.Tensor
    label: str
    entry: Mapping[str, Any]

    def tensor(self, key: str) -> torch.Tensor:
        """The value under `key`, which must have an element for each of the parameter's."""
        if key not in self.entry:
            raise ValueError(f"the state of {self.label} lacks {key!r}")
        if not isinstance(value := self.entry[key], torch.Tensor):
            fault = f"must be a tensor, not {type(value).__name__}"
        elif value.shape != self.param.shape:
            fault = f"has shape {tuple(value.shape)}, and the parameter {tuple(self.param.shape)}"
        else:
            return value
        raise ValueError(f"{key!r} of {self.label} {fault}")

    def copy(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        """A copy of the tensor under `key` that lies where and as the parameter does."""
        value = self.tensor(key)
        if value.is_complex() != dtype.is_complex or not (value.is_complex() or value.is_floating_point()):
            raise ValueError(f"{key!r} of {self.label} is {value.dtype}, and the parameter {self.param.dtype}")
        if Sharding.of(value) != Sharding.of(self.param):
            cure = "load it through torch.distributed.checkpoint"
            raise ValueError(f"{key!r} of {self.label} is not sharded like the parameter: {cure}")
        with outside_inference_mode(), torch.no_grad():
            return torch.empty_like(self.param, dtype=dtype).copy_(value)


def match(optimizer: Optimizer, saved: dict[str, Any], *, is_strict: bool = False) -> list[list[SavedParameter]]:
    """Check the outline, and pair each group's parameters with their entries by position, as torch does."""
    groups = optimizer.param_groups
    outline.check(type(optimizer).__name__, saved, groups, is_strict=is_strict)
    return [list(_match_group(*pair, saved["state"])) for pair in zip(groups, saved["param_groups"], strict=True)]


def _match_group(group: dict[str, Any], theirs: dict[str, Any], state: Mapping[Any, Any]) -> Iterator[SavedParameter]:
    keys = theirs["params"]
    for param, key, name in zip(group["params"], keys, group.get("param_names", keys), strict=True):
        if not isinstance(entry := state.get(key, {}), Mapping):
            raise ValueError(f"the state of parameter {name!r} must be a dict, not {type(entry).__name__}")
        yield SavedParameter(param, f"parameter {name!r}", entry)


def load_whole(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """`optimizer.load_state_dict`, with the checks and the copies that torch's own leaves out."""
    if not _loads_as_torch(optimizer):
        optimizer.load_state_dict(saved)
        return
    is_torchs = type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, LBFGS)
    matched = match(optimizer, saved, is_strict=is_torchs)
    for pairs in matched if is_torchs else ():
        _check_torch_state(pairs)
    needed = [group.keys() & optimizer.defaults.keys() for group in optimizer.param_groups]
    undo, name = prepare_undo(optimizer), type(optimizer).__name__
    try:
        optimizer.load_state_dict(saved)
        # Only now, since loading fills in the options that older versions of torch did not save.
        for index, group in enumerate(optimizer.param_groups):
            if missing := sorted(needed[index] - group.keys()):
                raise ValueError(f"group {index} of the checkpoint lacks {missing}: is it {name}'s?")
    except BaseException as error:
        undo()
        if isinstance(error, KeyError):
            raise ValueError(f"the checkpoint lacks {error}, which {name} needs") from error
        raise
    for param, _, entry in (pair for pairs in matched for pair in pairs):
        for key, value in entry.items():
            if isinstance(value, torch.Tensor) and optimizer.state[param].get(key) is value:
                optimizer.state[param][key] = value.clone()


def prepare_undo(optimizer: Optimizer) -> Callable[[], None]:
    """A function that takes `optimizer` back to where it is now, after a load."""
    if _loads_as_torch(optimizer):
        # torch's load builds new containers and leaves the old ones as they were.
        containers = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        return lambda: vars(optimizer).update(containers)
    try:
        checkpoint, groups = optimizer.state_dict(), [dict(group) for group in optimizer.param_groups]
    except TornError:  # there is nothing whole to go back to
        return lambda: None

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
    """Check what holds in torch.optim: state is scalar or like its parameter, with the same keys across a group."""
    stepped = [saved for saved in group if saved.entry]
    expected = sorted({key for saved in stepped for key in saved.entry if key not in _FACTORED_KEYS})
    for saved in stepped:
        for key in expected:
            if key not in saved.entry or getattr(saved.entry[key], "ndim", 0) > 0:
                saved.tensor(key)
