"""Checks a state dict, ours or another library's, and converts it to the forms that the optimizer needs."""

import copy
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from optdsl import interface
from optdsl.runtime import commit
from optdsl.runtime.checkpoint import outline
from optdsl.runtime.checkpoint.outline import FORMAT, TAG
from optdsl.runtime.options import NOT_LOADED
from optdsl.runtime.params import state
from optdsl.runtime.params.describe import check_groups
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Groups, IsNew, Rule, States


def own_group_keys(rule: Rule, earlier: Groups) -> dict[str, Any]:
    """What the runtime keeps in every group, alike. A distributed checkpoint needs each key from the start."""
    start: dict[str, Any] = dict.fromkeys(rule.shared_states, 0.0)
    start |= {"shared_started": False} if rule.shared_states else {}
    start |= {"train_mode": True} if rule.has_modes else {}
    return {key: earlier[0][key] if earlier else value for key, value in start.items()} | {TAG: f"{rule.name}/{FORMAT}"}


def load(rule: Rule, saved: Any, groups: Groups, states: States) -> None:
    """Everything is checked and converted before anything changes."""
    outline.check(rule.name, saved, groups, rule=rule.name)
    their_groups = saved["param_groups"]
    merged = [_merge_group(rule, group, theirs) for group, theirs in zip(groups, their_groups, strict=True)]
    members = check_groups(rule, merged, assertions=False)
    given = (saved["state"].get(key) for theirs in their_groups for key in theirs["params"])
    present = [(member, entries) for member, entries in zip(members, given, strict=True) if entries is not None]
    loaded = {}
    with torch.inference_mode(False), torch.no_grad():
        forms = [_forms(member, entries, _is_ours(their_groups[member.group])) for member, entries in present]
        for member, entries in present:
            _make_room(member, entries, states)
        for (member, entries), pairs in zip(present, forms, strict=True):
            if entries:
                loaded[member.param] = _convert(member, entries, pairs)
    commit.hold_signals()
    for group, new in zip(groups, merged, strict=True):
        group.update(new)
    states.clear()
    states.update(loaded)


def _is_ours(group: Mapping[str, Any]) -> bool:
    """A `torch.optim` class that has loaded one of ours passes the tag on, and adds its own options."""
    return TAG in group and "foreach" not in group


def _make_room(member: Member, entries: Mapping[str, Any], states: States) -> None:
    """Old state waits on the host while a file's takes its place. If the load fails, the next step brings it back."""
    is_from_host = all(value.is_cpu for value in entries.values() if isinstance(value, torch.Tensor))
    if is_from_host and member.device.type not in ("cpu", "meta") and member.sharding is None:
        old = states.get(member.param, {})
        old.update({key: old[key].cpu() for key in old.keys() & _own_keys(member.rule) if torch.is_tensor(old[key])})


def _own_keys(rule: Rule) -> set[str]:
    return {"step", interface.PARAMETER_REMAINDER, *(key for name in rule.states for key in state.keys_of(name))}


def _merge_group(rule: Rule, group: dict[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    kept = {"params", TAG, *(set(NOT_LOADED) - rule.hyperparameters.keys()), *group.keys() & {"param_names"}}
    # Shared state and the mode are state: what another library's file lacks starts again.
    start = own_group_keys(rule, [])
    if rule.shared_states and all(name in theirs for name in rule.shared_states):
        start["shared_started"] = True
    merged = group | start | copy.deepcopy({key: value for key, value in theirs.items() if key not in kept})
    for key, value in group.items():
        if isinstance(value, torch.Tensor) and key in rule.hyperparameters and isinstance(merged[key], torch.Tensor):
            merged[key] = merged[key].to(value.device)
    for key in start.keys() - {TAG}:
        if not isinstance(merged[key], numbers.Real) or (TAG in theirs and key not in theirs):
            kind = "a number" if key in rule.shared_states else "a bool"
            raise ValueError(f"{rule.name}: the state dict's groups must hold {kind} under '{key}'")
    return merged


def _forms(member: Member, entries: Any, is_ours: bool) -> list[tuple[Any, Any]]:
    """For each state to load, the form that it is in (None: start at zero) and the form that it needs."""
    rule = member.rule
    if not isinstance(entries, Mapping):
        raise ValueError(f"{rule.name}: the state of {member} is a {type(entries).__name__}, not a dict")
    if entries and member.is_dormant:
        raise ValueError(
            f"{rule.name}: the state dict has state for {member}, which is quantised or not initialised yet; "
            "load the model's weights first"
        )
    # Other libraries leave out a count that they do not need, and state that starts at something other than zero.
    optional = {source.state for source in rule.step.slots.values() if isinstance(source, IsNew)}
    optional |= set() if rule.step.reads_step(member.variant) else {"step"}
    needed = {"step", *(stored.name for stored in member.stored[1:])} - (set() if is_ours else optional)
    pairs = []
    for wanted in (member.stored[0], state.STEP, *map(member.stored_state, rule.own_states)) if entries else ():
        if found := state.find(wanted, entries):
            state.check(member, found, entries)
        elif wanted.name in needed and (wanted.name not in entries or wanted is state.STEP):
            raise ValueError(f"{rule.name}: the state '{wanted.name}' of {member} is missing from the state dict")
        if found or wanted is state.STEP or wanted.key is None:
            pairs.append((found, wanted))
    return pairs


def _convert(member: Member, entries: Mapping[str, Any], pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for found, wanted in pairs:
        converted |= state.convert(member, found, entries, wanted) if found else state.create(member, wanted)
    own_keys = _own_keys(member.rule)
    for key, value in entries.items():
        if key in own_keys:
            continue
        if isinstance(value, torch.Tensor):  # another program's; an accelerator may lack the dtype of a lone number
            converted[key] = value.detach().to(member.device if value.ndim else value.device, copy=True)
        else:
            converted[key] = copy.deepcopy(value)
    return converted
