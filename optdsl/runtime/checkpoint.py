"""Saves and loads state dicts. docs/checkpoints.md describes the format."""

import copy
import numbers
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from optdsl import interface
from optdsl.runtime import state
from optdsl.runtime.description import IsNew, Rule
from optdsl.runtime.hyperparameters import Settings
from optdsl.runtime.members import Member
from optdsl.runtime.options import NOT_LOADED
from optdsl.runtime.roster import check_groups, enlist
from optdsl.runtime.state_dicts import FORMAT, TAG, check_outline

Groups = Sequence[dict[str, Any]]
States = MutableMapping[torch.Tensor, dict[str, Any]]


def own_group_keys(rule: Rule, earlier: Groups) -> dict[str, Any]:
    """What the runtime keeps in every group, alike. A distributed checkpoint needs each key from the start."""
    start: dict[str, Any] = dict.fromkeys(rule.shared_states, 0.0)
    start |= {"shared_started": False} if rule.shared_states else {}
    start |= {"train_mode": True} if rule.has_modes else {}
    return {key: earlier[0][key] if earlier else value for key, value in start.items()} | {TAG: f"{rule.name}/{FORMAT}"}


def plain(value: Any) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` accepts, as far as it has an equal among them."""
    if isinstance(value, torch.Tensor) or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value.tolist() if hasattr(value, "tolist") else value


def save(rule: Rule, groups: Groups, states: States) -> dict[str, Any]:
    values = [Settings(rule, rule.step).refresh(group) for group in groups]
    with torch.no_grad():
        members = list(enlist(rule, rule.step, groups, values))
    saved_groups = [{key: plain(value) for key, value in group.items() if key != "params"} for group in groups]
    for number, group in enumerate(saved_groups):
        group.update({name: float(group[name]) for name in rule.shared_states})
        if isinstance(group.get("state_dtype"), torch.dtype):  # torch cannot gather a full state dict that has one
            group["state_dtype"] = str(group["state_dtype"])
        group["params"] = [member.index for member in members if member.group == number]
    saved = {
        member.index: _save_entries(member, states[member.param]) for member in members if states.get(member.param)
    }
    return {"state": saved, "param_groups": saved_groups}


def _save_entries(member: Member, entries: dict[str, Any]) -> dict[str, Any]:
    saved = {key: plain(value) for key, value in entries.items()}
    if member.sharding:  # neither gloo nor NCCL carries int16, so a remainder could not be gathered as it is
        remainders = {stored.extra_key for stored in member.stored if stored.format.rounding == "kahan"}
        saved |= {key: value.int() for key, value in saved.items() if key in remainders and torch.is_tensor(value)}
    step = saved.get("step", 0)
    if not (isinstance(step, torch.Tensor) and step.dtype is torch.float64):
        saved["step"] = torch.tensor(float(step), dtype=torch.float64)
    for stored in member.stored[1:]:
        if state.find(stored, entries) is None:  # not yet created, which a loader must tell from lost
            saved[stored.name] = None
    return saved


def load(rule: Rule, saved: Any, groups: Groups, states: States) -> None:
    """Everything is checked and converted before anything changes."""
    check_outline(rule, saved, groups)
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
