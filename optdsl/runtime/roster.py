"""Looks at every parameter before a step, refuses what cannot work, and sorts the rest into buckets.

Nothing here changes the optimizer. It runs again whenever a tensor or a variant has changed.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from optdsl.runtime import hyperparameters, layouts, shapes, shards, state, storage
from optdsl.runtime.backends import Backends, layout_obstacle
from optdsl.runtime.description import Method, Rule, Values, active
from optdsl.runtime.eager.runner import EagerRunner
from optdsl.runtime.hyperparameters import Settings
from optdsl.runtime.kernels.self_check import MakeRunner
from optdsl.runtime.members import Member, check_parameter
from optdsl.runtime.options import check_group_options, group_options
from optdsl.runtime.runner import GRADIENT_COLUMN, Work
from optdsl.runtime.storage import FLOAT_DTYPES, Format, Stored
from optdsl.runtime.watch import States

Group = Mapping[str, Any]


@dataclass
class Assignment:
    """The members of one bucket, who runs them and why."""

    work: Work
    group: int
    make_runner: MakeRunner
    reason: str
    members: list[Member] = field(default_factory=list)


@dataclass
class Roster:
    everyone: list[Member]  # those without a gradient too, since every rank must lay a collective out alike
    assignments: list[Assignment]
    # State to make before the step: the form it needs, and the form it is in now if it exists.
    pending: list[tuple[Member, Stored, Stored | None]]


def enlist(
    rule: Rule,
    method: Method,
    groups: Sequence[Group],
    values: Sequence[Values],
    first: int = 0,
    first_index: int = 0,
) -> Iterator[Member]:
    """Each parameter, checked, with its variant and the forms of its state."""
    index, seen = first_index + sum(len(group["params"]) for group in groups[:first]) - 1, set()
    for number, group in enumerate(groups[first:], first):
        options, names = check_group_options(group_options(rule, group)), group.get("param_names", ())
        alike: dict[tuple[Any, ...], Member] = {}
        forms: dict[tuple[Stored, ...], tuple[Stored, ...]] = {}
        for position, param in enumerate(group["params"]):
            index += 1
            member = Member(rule, param, index, number, names[position] if position < len(names) else None, options)
            if id(param) in seen:
                raise ValueError(f"{rule.name}: {member} is listed twice, and would be updated twice in a step")
            seen.add(id(param))
            if member.is_dormant:
                member.facts = shapes.facts(rule, method, member.shape, torch.float32)
                member.variant = method.variant_of(values[number] | member.facts)
                yield member
                continue
            model = alike.setdefault((member.shape, member.dtype, member.sharding, param.layout), member)
            if model is member:
                _describe(member, method, group, values[number])
                member.stored = forms.setdefault(member.stored, member.stored)  # so that identity tells equality
            member.facts, member.variant, member.stored = model.facts, model.variant, model.stored
            if layouts.overlaps_itself(shards.local(param)):
                raise ValueError(f"{rule.name}: {member} overlaps itself in memory, as `expand` does; clone it")
            yield member


def _describe(member: Member, method: Method, group: Group, values: Values) -> None:
    rule = member.rule
    check_parameter(member, needs_axes=False)
    member.facts = shapes.facts(rule, method, member.shape, member.dtype)
    for key, fact in method.facts.items():
        if fact.state:
            member.facts[key] = member.stored_state(fact.state).format.limit(fact.name)
    known = values | member.facts
    if any(check.uses_shape for check in method.checks):
        hyperparameters.check(rule, method, group, known, assertions=False, parameter=str(member))
    member.variant = method.variant_of(known)
    check_parameter(member, method.needs_axes(member.variant))
    names = set(active(method.mentions, member.variant))
    if method is rule.step:  # a distributed checkpoint expects one step to create all state
        names.update(name for other in rule.methods[1:] for name in other.mentions if name not in method.mentions)
    member.stored = (
        member.stored_parameter(),
        *(member.stored_state(name) for name in rule.own_states if name in names),
    )
    if rule.has_modes and method.name in ("train", "eval"):
        # The count stands still, so each switch would draw the same bits and push the weights the same way.
        member.stored = tuple(map(storage.without_chance, member.stored))


def takes_part(method: Method, param: torch.Tensor, states: States) -> bool:
    return param.grad is not None if method.takes_gradient else bool(states.get(param))


def draw_up(
    method: Method,
    everyone: list[Member],
    states: States,
    values: Sequence[Values],
    backends: Backends,
    *,
    supposed: Container[int] = (),
) -> Roster:
    """`supposed`: the ids of parameters to take as having a gradient that lies as they do, if they have none."""
    roster = Roster(everyone, [], [])
    present = [m for m in everyone if takes_part(method, m.param, states) or id(m.param) in supposed]
    present = [member for member in present if not member.is_dormant]
    tensors = {member: _inspect(member, method, states.get(member.param, {}), roster) for member in present}
    written = ((t, m) for m, columns in tensors.items() for column, t in columns.items() if column != GRADIENT_COLUMN)
    overlapping = set(layouts.sharing_memory(written))
    assignments: dict[tuple[Any, ...], Assignment] = {}
    for member, columns in tensors.items():
        in_rows = method.needs_axes(member.variant) or any(stored.format.code for stored in member.stored)
        obstacle = layout_obstacle(member, columns, in_rows)
        member.shares_memory = member in overlapping
        if member.shares_memory and not obstacle:
            obstacle = "it shares memory with another parameter or state"
        gradient_dtype = columns[GRADIENT_COLUMN].dtype.to_real() if method.takes_gradient else None
        key: tuple[Any, ...] = (member.group, member.variant, member.device, member.dtype, gradient_dtype, obstacle)
        key += (id(member.stored), member.sharding is None)
        if key not in assignments:
            formats = [(stored.column, stored.format) for stored in member.stored]
            formats += [(GRADIENT_COLUMN, Format(gradient_dtype))] if gradient_dtype in FLOAT_DTYPES else []
            work = Work(member.rule, method, member.variant, member.device, tuple(formats), in_rows)
            choice = (EagerRunner, obstacle) if obstacle else backends.choose(work, member, values[member.group])
            assignments[key] = Assignment(work, member.group, *choice)
        assignments[key].members.append(member)
    roster.assignments = list(assignments.values())
    return roster


def _inspect(member: Member, method: Method, entries: Mapping[str, Any], roster: Roster) -> dict[int, torch.Tensor]:
    """Returns the local tensors that the step will use as they are, by column."""
    tensors = {0: shards.local(member.param)}
    if layouts.has_lost_storage(tensors[0]):
        raise RuntimeError(f"{member.rule.name}: {member} has no storage: it was freed")
    if method.takes_gradient:
        tensors[GRADIENT_COLUMN] = tensors[0] if member.param.grad is None else _checked_gradient(member)
    new = []
    for stored in (*member.stored, state.STEP):
        if entries and state.is_ready(member, stored, entries):
            keys = enumerate((stored.key, stored.extra_key), stored.column)
            tensors |= {column: shards.local(entries[key]) for column, key in keys if key}
        elif stored.key or stored.extra_key or entries:
            found = state.find(stored, entries) if entries else None
            if found:
                state.check(member, found, entries)
            else:
                new.append(stored.name)
            roster.pending.append((member, stored, found))
    member.new = frozenset(new)
    return tensors


def _checked_gradient(member: Member) -> torch.Tensor:
    gradient = member.param.grad
    assert gradient is not None
    if gradient.layout is not torch.strided:
        fault = "is sparse; use a dense one, such as that of nn.Embedding(sparse=False), or torch.optim.SparseAdam"
    elif gradient.shape != member.shape:
        fault = f"has shape {tuple(gradient.shape)}"
    elif gradient.device != member.device:
        fault = f"is on {gradient.device}, and the parameter on {member.device}"
    elif gradient.is_complex() != member.dtype.is_complex or not (
        gradient.is_floating_point() or gradient.is_complex()
    ):
        fault = f"has dtype {gradient.dtype}, and the parameter {member.dtype}"
    elif shards.is_sharded(gradient) != (member.sharding is not None):
        fault = "must be a DTensor exactly if the parameter is"
    elif layouts.has_lost_storage(part := member.local_gradient()):
        fault = "has no storage: it was freed"
    elif part.shape != member.local_shape:
        fault = f"has a local shard of shape {tuple(part.shape)}, and the parameter one of {member.local_shape}"
    else:
        return part  # type: ignore[no-any-return]
    raise RuntimeError(f"{member.rule.name}: the gradient of {member} {fault}")


def check_groups(rule: Rule, groups: Sequence[Group], first: int = 0, *, assertions: bool = True) -> list[Member]:
    """Run every check on the groups from `first` on. Returns their members, for the step."""
    members = []
    for method in reversed(rule.methods):
        values = [Settings(rule, method).refresh(group, assertions=assertions) for group in groups[first:]]
        hyperparameters.check_agreement(rule, method, groups)
        with torch.no_grad():
            members = list(enlist(rule, method, groups, [{}] * first + values, first=first))
    return members
