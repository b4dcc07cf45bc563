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

FORMAT = 1
TAG = "optdsl"  # the group key that holds "<rule>/<format>"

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
    return value.tolist() if hasattr(value, "tolist") else value


def save(rule: Rule, groups: Groups, states: States) -> dict[str, Any]:
    values = [Settings(rule, rule.step).refresh(group) for group in groups]
    with torch.no_grad():
        members = list(enlist(rule, rule.step, groups, values))
    saved_groups = [{key: plain(value) for key, value in group.items() if key != "params"} for group in groups]
    for number, group in enumerate(saved_groups):
        group.update({name: float(group[name]) for name in rule.shared_states})
        group["params"] = [member.index for member in members if member.group == number]
    saved = {
        member.index: _save_entries(member, states[member.param]) for member in members if states.get(member.param)
    }
    return {"state": saved, "param_groups": saved_groups}


def _save_entries(member: Member, entries: dict[str, Any]) -> dict[str, Any]:
    saved = {key: plain(value) for key, value in entries.items()}
    step = saved.get("step", 0)
    if not (isinstance(step, torch.Tensor) and step.dtype is torch.float64):
        saved["step"] = torch.tensor(float(step), dtype=torch.float64)
    for stored in member.stored[1:]:
        if state.find(stored, entries) is None:  # not yet created, which a loader must tell from lost
            saved[stored.name] = None
    return saved


def load(rule: Rule, saved: Any, groups: Groups, states: States) -> None:
    """Everything is checked and converted before anything changes."""
    _check_outline(rule, saved, groups)
    merged = [_merge_group(rule, group, theirs) for group, theirs in zip(groups, saved["param_groups"], strict=True)]
    members = check_groups(rule, merged, assertions=False)
    listed = [number for group in saved["param_groups"] for number in group["params"]]
    for number in saved["state"].keys() - set(listed):
        raise ValueError(
            f"{rule.name}: the state dict has state for parameter {number!r}, which none of its groups lists"
        )
    present = [
        (m, saved["state"][n]) for m, n in zip(members, listed, strict=True) if saved["state"].get(n) is not None
    ]
    forms = [_forms(member, entries, TAG in saved["param_groups"][member.group]) for member, entries in present]

    loaded = {}
    with torch.inference_mode(False), torch.no_grad():
        for (member, entries), pairs in zip(present, forms, strict=True):
            if entries:
                loaded[member.param] = _convert(member, entries, pairs)
    for group, new in zip(groups, merged, strict=True):
        group.update(new)
    states.clear()
    states.update(loaded)


def _check_outline(rule: Rule, saved: Any, groups: Groups) -> None:
    for key, kind in (("state", Mapping), ("param_groups", Sequence)):
        if not isinstance(saved, Mapping) or not isinstance(saved.get(key), kind):
            raise ValueError(f"{rule.name}: this is not an optimizer's state dict: it has no '{key}'")
    for number, theirs in enumerate(saved["param_groups"]):
        if not isinstance(theirs, Mapping) or not isinstance(theirs.get("params"), Sequence):
            raise ValueError(f"{rule.name}: group {number} of the state dict has no 'params'")
        name, _, version = str(theirs.get(TAG, f"{rule.name}/{FORMAT}")).rpartition("/")
        if name != rule.name:
            raise ValueError(f"{rule.name}: this checkpoint was saved by {name or theirs[TAG]}, another rule")
        if not version.isdecimal() or int(version) > FORMAT:
            raise ValueError(
                f"{rule.name}: this checkpoint has format {version}, and this optdsl reads up to {FORMAT}; upgrade it"
            )
    sizes, their_sizes = ([len(group["params"]) for group in side] for side in (groups, saved["param_groups"]))
    if sizes != their_sizes:
        raise ValueError(
            f"{rule.name}: the state dict's groups have {their_sizes} 'params', and the optimizer's {sizes}"
        )
    names, their_names = (
        [n for group in side for n in group.get("param_names", ())] for side in (groups, saved["param_groups"])
    )
    if names != their_names and sorted(names) == sorted(their_names):
        name, theirs = next(pair for pair in zip(names, their_names, strict=True) if pair[0] != pair[1])
        raise ValueError(
            f"{rule.name}: the state dict's 'param_names' are in another order: it has {theirs!r} for {name!r}"
        )


def _merge_group(rule: Rule, group: dict[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        "params",
        TAG,
        *(key for key in NOT_LOADED if key not in rule.hyperparameters),
        *group.keys() & {"param_names"},
    }
    # Shared state is state: what the file lacks starts again.
    merged = group | own_group_keys(rule, []) | copy.deepcopy({k: v for k, v in theirs.items() if k not in kept})
    for key, value in group.items():
        if isinstance(value, torch.Tensor) and key in rule.hyperparameters and isinstance(merged[key], torch.Tensor):
            merged[key] = merged[key].to(value.device)
    for name in rule.shared_states:
        if not isinstance(merged[name], numbers.Real) or (TAG in theirs and name not in theirs):
            raise ValueError(f"{rule.name}: the state dict's groups must hold a number under '{name}'")
    return merged


def _forms(member: Member, entries: Any, is_ours: bool) -> list[tuple[Any, Any]]:
    """For each state to load, the form that it is in (None: start at zero) and the form that it needs."""
    rule = member.rule
    if not isinstance(entries, Mapping):
        raise ValueError(f"{rule.name}: the state of {member} is a {type(entries).__name__}, not a dict")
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
    ours = {"step", interface.PARAMETER_REMAINDER, *(key for name in member.rule.states for key in state.keys_of(name))}
    converted = {}
    for found, wanted in pairs:
        converted |= state.convert(member, found, entries, wanted) if found else state.create(member, wanted)
    others = {key: value for key, value in entries.items() if key not in ours}
    return converted | {
        k: v.detach().clone() if isinstance(v, torch.Tensor) else copy.deepcopy(v) for k, v in others.items()
    }
