"""How a wrapper's state is laid into its base's checkpoint, and taken out again.

`torch.distributed.checkpoint` keeps only `state` and `param_groups`, and wants tensors in the first. So a wrapper's
tensors join each parameter's state, and its settings and counts join each group, under keys that start with
`wrapper_`. The keys of a wrapper further in become `wrapper_inner_...`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optdsl.optim.wrapper._arguments import checked_count, checked_number
from optdsl.runtime import layers
from optdsl.runtime.layers import Buffers, SavedParameter, StateDict

FORMAT_VERSION = 1
_OWN = "wrapper_"
_INNER = "wrapper_inner_"


@dataclass(frozen=True)
class Progress:
    """What a wrapper saves besides tensors."""

    sync_rate: float
    sync_period: int
    steps: int
    steps_since_sync: int


def merge(
    wrapper: Optimizer, base: StateDict, kind: str, progress: Progress, buffers: Mapping[Tensor, Buffers]
) -> StateDict:
    """A copy of the base's checkpoint with the wrapper's state in it."""
    state, saved_groups = dict(base["state"]), []
    for group, saved in zip(wrapper.param_groups, base["param_groups"], strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            if key in state or param in buffers:
                state[key] = _with_own(state.get(key, {}), buffers.get(param, {}))
        # Frozen parameters have no buffers. This tells them from parameters whose buffers were lost.
        tracked = "".join("1" if param in buffers else "0" for param in group["params"])
        own = {"format": f"{kind}/{FORMAT_VERSION}", "tracked": tracked, **asdict(progress)}
        saved_groups.append(_with_own(saved, own))
    return {**base, "state": state, "param_groups": saved_groups}


def copies(saved: SavedParameter, dtypes: Mapping[str, torch.dtype]) -> Buffers:
    """A parameter's buffers, checked and copied to where it is."""
    return {name: saved.copy(_OWN + name, dtype) for name, dtype in dtypes.items()}


def split(
    wrapper: Optimizer, state_dict: StateDict, kind: str
) -> tuple[StateDict, Progress, dict[Tensor, SavedParameter]]:
    """The base's checkpoint, the wrapper's progress, and the entries of the parameters that have buffers."""
    matched = layers.match(wrapper, state_dict)
    saved_groups = state_dict["param_groups"]
    for index, saved_group in enumerate(saved_groups):
        _check_format(index, saved_group, kind)
    progress = _read_progress(saved_groups[0])

    buffers = {}
    for index, group in enumerate(matched):
        tracked = _setting(saved_groups[index], "tracked")
        if not isinstance(tracked, str) or len(tracked) != len(group):
            raise ValueError(f"'{_OWN}tracked' of group {index} must have one digit for each parameter")
        for saved, digit in zip(group, tracked, strict=True):
            # torch.distributed.checkpoint leaves out all state of a parameter that is frozen now,
            # and FSDP1 that of one of which this rank has no elements.
            if digit == "1" and (saved.entry or (saved.param.requires_grad and saved.param.numel())):
                buffers[saved.param] = saved

    state = dict(state_dict["state"])
    for key in (key for saved_group in saved_groups for key in saved_group["params"]):
        if entry := _without_own(state.pop(key, {})):
            state[key] = entry
    return {**state_dict, "state": state, "param_groups": list(map(_without_own, saved_groups))}, progress, buffers


def merge_settings(base: StateDict, kind: str, settings: Mapping[str, Any]) -> StateDict:
    """Add a wrapper's settings to its base's checkpoint. The parameters' state stays the base's, key for key."""
    own = {"format": f"{kind}/{FORMAT_VERSION}", **settings}
    return {**base, "param_groups": [_with_own(saved, own) for saved in base["param_groups"]]}


def split_settings(
    wrapper: Optimizer, state_dict: StateDict, kind: str, unwrapped: Mapping[str, Any]
) -> tuple[StateDict, Mapping[str, Any]]:
    """The base's checkpoint, and the wrapper's settings: those in `unwrapped`, if the checkpoint is the base's own."""
    layers.match(wrapper, state_dict)
    saved_groups = state_dict["param_groups"]
    if not any(str(saved.get(_OWN + "format")).partition("/")[0] == kind for saved in saved_groups):
        return state_dict, unwrapped
    for index, saved_group in enumerate(saved_groups):
        _check_format(index, saved_group, kind)
    settings = {name: _setting(saved_groups[0], name) for name in unwrapped}
    return {**state_dict, "param_groups": list(map(_without_own, saved_groups))}, settings


def _with_own(inner: Mapping[Any, Any], own: Mapping[str, Any]) -> dict[Any, Any]:
    merged = {_INNER + key.removeprefix(_OWN) if _starts(key, _OWN) else key: value for key, value in inner.items()}
    return merged | {_OWN + name: value for name, value in own.items()}


def _without_own(merged: Mapping[Any, Any]) -> dict[Any, Any]:
    inner = {key: value for key, value in merged.items() if not _starts(key, _OWN)}
    return inner | {_OWN + key.removeprefix(_INNER): value for key, value in merged.items() if _starts(key, _INNER)}


def _starts(key: object, prefix: str) -> bool:
    return isinstance(key, str) and key.startswith(prefix)


def _check_format(index: int, saved_group: Mapping[str, Any], kind: str) -> None:
    if _OWN + "format" not in saved_group:
        raise ValueError(
            f"group {index} of the checkpoint has no '{_OWN}format', so it holds no state of {kind}. "
            "Load a checkpoint of the base alone with opt.base_optimizer.load_state_dict(). "
            "With torch.distributed.checkpoint, leave flatten_optimizer_state_dict off: it drops a wrapper's state"
        )
    saved_kind, _, version = str(saved_group[_OWN + "format"]).partition("/")
    if saved_kind != kind:
        raise ValueError(f"the checkpoint is {saved_kind}'s ('{_OWN}format'), and this optimizer is {kind}")
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"the checkpoint has format {kind}/{version} ('{_OWN}format'), "
            f"and this release reads {kind}/{FORMAT_VERSION}: upgrade optdsl"
        )


def _setting(saved_group: Mapping[str, Any], name: str) -> Any:
    if _OWN + name not in saved_group:
        raise ValueError(f"a parameter group of the checkpoint lacks '{_OWN}{name}'")
    return saved_group[_OWN + name]


def _read_progress(saved_group: Mapping[str, Any]) -> Progress:
    def count(name: str, low: int) -> int:
        return checked_count(f"'{_OWN}{name}'", _setting(saved_group, name), low)

    rate = checked_number(f"'{_OWN}sync_rate'", _setting(saved_group, "sync_rate"), 0, 1)
    return Progress(rate, count("sync_period", 1), count("steps", 0), count("steps_since_sync", 0))
