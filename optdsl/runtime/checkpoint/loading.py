"""Checks a state dict, ours or another library's, and converts it to the forms that the optimizer needs."""

import copy
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from optdsl.interface import GROUP_STARTED
from optdsl.runtime import commit
from optdsl.runtime.checkpoint import outline, translation
from optdsl.runtime.checkpoint.outline import FORMAT, TAG
from optdsl.runtime.options import NOT_LOADED, GroupOptions, group_options
from optdsl.runtime.params import state
from optdsl.runtime.params.describe import check_groups, chunking_of, offload
from optdsl.runtime.params.host_memory import Pool
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.owners import Owners
from optdsl.runtime.rule.description import Groups, Rule, States


class _Incoming(NamedTuple):
    """One parameter's state in a checkpoint, checked and not yet copied."""

    member: Member
    entries: Mapping[str, Any]
    forms: list[tuple[Any, Any]]
    extras: dict[str, Any]  # copies of what another program keeps there


def own_group_keys(rule: Rule, earlier: Groups) -> dict[str, Any]:
    """What the runtime keeps in every group. A distributed checkpoint needs each key from the start."""
    start: dict[str, Any] = dict.fromkeys(rule.shared_states, 0.0) | dict.fromkeys(rule.states_by_flag, False)
    start |= {"train_mode": True} if rule.has_modes else {}
    alike = start.keys() - {GROUP_STARTED, *rule.states_by_flag.get(GROUP_STARTED, ())}
    return start | {key: group[key] for group in earlier[:1] for key in alike} | {TAG: f"{rule.name}/{FORMAT}"}


def load(
    rule: Rule,
    saved: Any,
    groups: Groups,
    states: States,
    *,
    options: Mapping[str, Any] | None = None,
    release: Callable[[], None] = lambda: None,
) -> None:
    """Everything is checked before anything changes. Then `release` must drop other references to the old state."""
    merged, incoming = check(rule, saved, groups, options or {})
    incoming = [item for item in incoming if item.entries]
    offload((item.member for item in incoming), bool(options and options.get("offload_state")))
    pool = state.pool_for((item.member, wanted) for item in incoming for _, wanted in item.forms)
    commit.hold_signals()
    release()
    with commit.outside_inference_mode(), torch.no_grad():
        _replace_state(states, incoming, pool)
    for group, new in zip(groups, merged, strict=True):
        group.update(new)


def check(rule: Rule, saved: Any, groups: Groups, options: Mapping[str, Any]) -> tuple[Groups, list[_Incoming]]:
    """Raise if a load would be refused. Returns the new groups and state. `options` are the whole optimizer's."""
    outline.check(rule.name, saved, groups, rule=rule.name, spare=rule.followed.dropped)
    their_groups, merged = saved["param_groups"], []
    for number, (group, theirs) in enumerate(zip(groups, their_groups, strict=True)):
        translated = theirs if TAG in theirs else translation.translate_group(rule, number, theirs, group, options)
        merged.append(_merge_group(rule, group, translated))
    if rule.has_modes and len({bool(group["train_mode"]) for group in merged}) > 1:
        raise ValueError(f"{rule.name}: the state dict's groups differ in 'train_mode'; save it after train()")
    members = check_groups(rule, merged, assertions=False, owners=Owners(options.get("replica_group")))
    given = (saved["state"].get(key) for theirs in their_groups for key in theirs["params"])
    present = [(member, entries) for member, entries in zip(members, given, strict=True) if entries is not None]
    with commit.outside_inference_mode(), torch.no_grad():
        return merged, [_check_state(member, entries, their_groups[member.group]) for member, entries in present]


def _check_state(member: Member, entries: Any, their_group: Mapping[str, Any]) -> _Incoming:
    # Another library's file says nothing of chunks, and its elementwise state fits any.
    has_own_state = any(stored.domain != "elements" for stored in member.stored)
    if entries and (TAG in their_group or (has_own_state and not translation.may_have_blocks(member))):
        _check_view(member, their_group)
    if TAG not in their_group:
        entries = translation.translate_state(member, entries, their_group)
    return _Incoming(member, entries, _forms(member, entries, _is_ours(their_group)), _copy_extras(member, entries))


def _check_view(member: Member, their_group: Mapping[str, Any]) -> None:
    """Refuse to go on with another idea of what the parameter is: a load sets none of the options that say so."""
    ours, theirs = member.options, group_options(member.rule, their_group)
    if member.rule.sees_axes and len(member.shape) > 1 and bool(ours.transposed) != bool(theirs.transposed):
        raise ValueError(
            f"{member.rule.name}: the state of {member} was saved with transposed={theirs.transposed}, "
            f"and its group has transposed={ours.transposed}: make the optimizer as the saved one was made"
        )
    try:
        is_same = chunking_of(member, theirs) == member.chunking
    except (TypeError, ValueError):
        is_same = False
    if not is_same:
        raise ValueError(
            f"{member.rule.name}: the state of {member} was saved with {_cuts(theirs)}, "
            f"and its group has {_cuts(ours)}: make the optimizer as the saved one was made"
        )


def _cuts(options: GroupOptions) -> str:
    return f"chunks={options.chunks!r} along axis {options.chunk_dim} and block_size={options.block_size!r}"


def _replace_state(states: States, incoming: list[_Incoming], pool: Pool) -> None:
    """Old state makes way one parameter at a time. It is never written to, since a state dict may refer to it."""
    loaded, count = {}, len(states)
    try:
        for item in incoming:
            if item.member.sharding is None:  # a shard's conversion may yet fail, in a collective
                states.pop(item.member.param, None)
            loaded[item.member.param] = _convert(item, pool)
            states.pop(item.member.param, None)
    except BaseException:
        # Not sooner: a layer that loads several optimizers would be torn by a later one's mere refusal.
        if len(states) < count:
            commit.begin_storing()
        raise
    states.clear()
    states.update(loaded)


def _is_ours(group: Mapping[str, Any]) -> bool:
    """Whether optdsl saved this group. A torch class that has loaded ours passes the tag on, but adds `foreach`."""
    return TAG in group and "foreach" not in group


def _own_keys(rule: Rule) -> set[str]:
    return {"step", *(key for name in (None, *rule.states) for key in state.keys_of(name))}


def _merge_group(rule: Rule, group: dict[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    kept = {"params", TAG, *(set(NOT_LOADED) - rule.group_keys), *group.keys() & {"param_names"}}
    # Shared state and the mode are state: what another library's file lacks starts again.
    start = own_group_keys(rule, [])
    start |= {flag: all(name in theirs for name in names) for flag, names in rule.states_by_flag.items()}
    # In a file of ours, such a flag is off unless it is there.
    off: dict[str, Any] = {flag: False for flag in rule.followed.stored_if_set if flag in group and TAG in theirs}
    merged = group | off | start | copy.deepcopy({key: value for key, value in theirs.items() if key not in kept})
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
    optional = {*rule.step.new_slots.values(), *rule.given_states}
    optional |= set() if rule.step.reads_step(member.variant) else {"step"}
    needed = {"step", *(stored.name for stored in member.stored[1:])} - (set() if is_ours else optional)
    used = {stored.name for stored in member.stored}
    pairs = []
    for wanted in (member.stored[0], state.STEP, *map(member.stored_state, rule.own_states)) if entries else ():
        if wanted.domain == "matrix" and wanted.name not in used and torch.is_tensor(kept := entries.get(wanted.key)):
            wanted = replace(wanted, shape=tuple(kept.shape))  # left by earlier settings, which gave it its shape
        if found := state.find(wanted, entries):
            state.check(member, found, entries)
        elif wanted.name in needed and (wanted.name not in entries or wanted is state.STEP):
            raise ValueError(f"{rule.name}: the state '{wanted.name}' of {member} is missing from the state dict")
        if found or wanted is state.STEP or wanted.key is None:
            pairs.append((found, wanted))
    return pairs


def _convert(incoming: _Incoming, pool: Pool) -> dict[str, Any]:
    member, entries, converted = incoming.member, incoming.entries, dict[str, Any]()
    for found, wanted in incoming.forms:
        converted |= (
            state.convert(member, found, entries, wanted, pool) if found else state.create(member, wanted, pool)
        )
    return converted | incoming.extras


def _copy_extras(member: Member, entries: Mapping[str, Any]) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    own_keys = _own_keys(member.rule)
    for key, value in entries.items():
        if key in own_keys:
            continue
        if isinstance(value, torch.Tensor):  # another program's; an accelerator may lack the dtype of a lone number
            extras[key] = value.detach().to(member.device if value.ndim else value.device, copy=True)
        else:
            extras[key] = copy.deepcopy(value)
    return extras
