"""Turns parameter groups into members: each parameter checked, with its variant and the forms of its state."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from optdsl.runtime.options import check_group_options, group_options
from optdsl.runtime.params import dtensor, shapes, storage, strides
from optdsl.runtime.params.member import Member, check_parameter
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule import hyperparameters
from optdsl.runtime.rule.description import Groups, Method, Rule, Values, active
from optdsl.runtime.rule.hyperparameters import Answers, Reader


def describe(rule: Rule, method: Method, groups: Groups, answers: Answers, first_index: int = 0) -> Iterator[Member]:
    """`first_index` is the number of the optimizer's parameters that come before these groups."""
    index, seen = first_index, set()
    forms: dict[tuple[Stored, ...], tuple[Stored, ...]] = {}
    for number, group in enumerate(groups):
        options, names = check_group_options(group_options(rule, group)), group.get("param_names", ())
        values = answers.of_group(number)
        alike: dict[tuple[Any, ...], Member] = {}
        for position, param in enumerate(group["params"]):
            member = Member(rule, param, index, number, names[position] if position < len(names) else None, options)
            if id(param) in seen:
                raise ValueError(f"{rule.name}: {member} is listed twice, and would be updated twice in a step")
            seen.add(id(param))
            index += 1
            if member.is_dormant:
                member.facts = shapes.facts(rule, method, member.shape, torch.float32)
                member.variant = method.variant_of(values | member.facts)
                yield member
                continue
            model = alike.setdefault((member.shape, member.dtype, member.sharding, param.layout), member)
            if model is member:
                _fill_in(member, method, group, values)
                member.stored = forms.setdefault(member.stored, member.stored)  # so that identity tells equality
            member.facts, member.variant, member.stored = model.facts, model.variant, model.stored
            if strides.overlaps_itself(dtensor.local(param)):
                raise ValueError(f"{rule.name}: {member} overlaps itself in memory, as `expand` does; clone it")
            yield member


def _fill_in(member: Member, method: Method, group: Mapping[str, Any], values: Values) -> None:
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
    if method.counts:  # a distributed checkpoint expects one step to create all state
        names.update(name for other in rule.methods[1:] for name in other.mentions if name not in method.mentions)
    member.stored = (
        member.stored_parameter(),
        *(member.stored_state(name) for name in rule.own_states if name in names),
    )
    if rule.has_modes and method.name in ("train", "eval"):
        # The count stands still, so each switch would draw the same bits and push the weights the same way.
        member.stored = tuple(map(storage.without_random_rounding, member.stored))


def check_groups(rule: Rule, groups: Groups, *, assertions: bool = True, first_index: int = 0) -> list[Member]:
    """Run every method's checks on the groups and their parameters. Returns the members as the step sees them."""
    members = []
    for method in reversed(rule.methods):
        answers = Reader(rule, method).read(groups, assertions=assertions)
        with torch.no_grad():
            members = list(describe(rule, method, groups, answers, first_index))
    return members


def check_last_group(rule: Rule, groups: Groups) -> None:
    """For a group that has just been added. Those before it agree with each other, so one of them stands for all."""
    check_groups(rule, groups[-1:], first_index=sum(len(group["params"]) for group in groups[:-1]))
    for name in (name for method in rule.methods for name in method.shared_from):
        hyperparameters.check_agreement(rule, name, {0: groups[0][name], len(groups) - 1: groups[-1][name]})
