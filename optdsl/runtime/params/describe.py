"""Turns parameter groups into members: each parameter checked, with its variant and the forms of its state."""

import copy
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch

from optdsl.interface import COUNT
from optdsl.runtime.options import GroupOptions, check_group_options, group_options
from optdsl.runtime.params import dtensor, host_memory, shapes, storage, strides
from optdsl.runtime.params.chunks import Chunking
from optdsl.runtime.params.member import Member, View, check_parameter
from optdsl.runtime.params.owners import Owners
from optdsl.runtime.params.places import placing_of
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule import hyperparameters
from optdsl.runtime.rule.description import Groups, Method, Rule, Values, Variant, active
from optdsl.runtime.rule.hyperparameters import Answers, Reader

MOST_MATRIX_BYTES = 2**31  # of one matrix state of one parameter or chunk: a float32 square of side 23,170


def describe(
    rule: Rule, method: Method, groups: Groups, answers: Answers, first_index: int = 0, owners: Owners | None = None
) -> Iterator[Member]:
    """Make a member of each parameter. If `groups` is a part of an optimizer, pass its first index."""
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
                member.views = (View(member.facts, member.variant, matrix_sizes(method, values | member.facts)),)
                yield member
                continue
            if (key := (member.shape, member.dtype, member.device, member.sharding, param.layout)) not in alike:
                _fill_in(sample := alike.setdefault(key, copy.copy(member)), method, group, values)
                sample.stored = forms.setdefault(sample.stored, sample.stored)  # equal forms are then one object
            sample = alike[key]
            member.facts, member.variant, member.stored = sample.facts, sample.variant, sample.stored
            member.chunking, member.placing, member.views = sample.chunking, sample.placing, sample.views
            member.wide_states = sample.wide_states
            if owners:
                owners.assign(member)
            if strides.overlaps_itself(dtensor.local(param)):
                raise ValueError(f"{rule.name}: {member} overlaps itself in memory, as `expand` does; clone it")
            yield member


def offload(members: Iterable[Member], is_asked: bool) -> None:
    """Apply `offload_state`, which does nothing for parameters on a CPU."""
    for member in members if is_asked else ():
        member.is_offloaded = host_memory.applies_to(member.device)
        if member.is_offloaded and not host_memory.can_map(member.device):
            raise RuntimeError(
                f"{member.rule.name}: offload_state needs a GPU with kernels, and {member.device} has none"
            )


def _fill_in(member: Member, method: Method, group: Mapping[str, Any], values: Values) -> None:
    rule = member.rule
    member.chunking = chunking_of(member, member.options)
    if member.chunking:
        member.placing = placing_of(rule, member.chunking, member.shape, member.sharding)
    check_parameter(member, needs_axes=False)
    member.wide_states = _wide_states(member, method, group, values)
    # The sizes come first, since a fact may be a limit of the format that a matrix of that size gets.
    known = [shapes.facts(rule, method, shape, member.dtype) for shape in member.seen_shapes()]
    member.views = tuple(View(facts, None, matrix_sizes(method, values | facts)) for facts in known)
    seen = zip(member.views, member.seen_shapes(), strict=True)
    member.views = tuple(_completed(view, member, method, group, values, shape) for view, shape in seen)
    member.facts, member.variant, _ = member.views[0]
    if len({_totals(method, variant) for variant in member.variants}) > 1:
        raise ValueError(f"{rule.name}: the chunks of {member} differ so much in size that they take different totals")
    check_parameter(member, any(map(method.needs_axes, member.variants)))
    names = {name for variant in member.variants for name in active(method.mentions, variant)}
    if method.counts:  # a distributed checkpoint expects one step to create all state
        names.update(name for other in rule.methods[1:] for name in other.mentions if name not in method.mentions)
    member.stored = (
        member.stored_parameter(),
        *(member.stored_state(name) for name in rule.own_states if name in names),
    )
    for stored in member.stored:
        if not stored.is_swept:
            _check_size(member, stored, method, group)
    if rule.has_modes and method.name in ("train", "eval"):
        # The count stands still, so each switch would draw the same bits and push the weights the same way.
        member.stored = tuple(map(storage.without_random_rounding, member.stored))


def _wide_states(member: Member, method: Method, group: Mapping[str, Any], values: Values) -> frozenset[str]:
    """The state that default options keep in float32. The step decides, so that all methods find it alike."""
    rule, options = member.rule, member.options
    if member.dtype is not torch.bfloat16 or options.rounding or options.state_dtype:
        return frozenset()
    values = values if method is rule.step else Reader(rule, rule.step).read([dict(group)]).of_group(0)
    facts = shapes.facts(rule, rule.step, member.seen_shapes()[0], torch.float32)
    return rule.step.delicate_states(rule.step.variant_of(values | facts))


def chunking_of(member: Member, options: GroupOptions) -> Chunking | None:
    """How the member is cut into chunks. None if it stays whole, or if chunks would change nothing for the rule."""
    try:
        chunking = Chunking.of(member.stored_shape, options, member.is_transposed, member.rule.matrix_view)
    except ValueError as error:
        raise ValueError(f"{member.rule.name}: {member} {error}") from None
    return None if member.rule.is_elementwise else chunking


def matrix_sizes(method: Method, values: Values) -> dict[str, tuple[int, int]]:
    """State that this variant does not have may come out with sizes that are no numbers. Those are 0."""
    if method.sizes is None:
        return {}
    whole = {name: [int(n) if 0 <= n < math.inf else 0 for n in sizes] for name, sizes in method.sizes(values).items()}
    return {name: (rows, cols) for name, (rows, cols) in whole.items()}


def _check_size(member: Member, stored: Stored, method: Method, group: Mapping[str, Any]) -> None:
    shape = max(member.own_shapes(stored), key=lambda own: math.prod(own[-2:]))[-2:]
    if (size := math.prod(shape) * stored.format.dtype.itemsize) > MOST_MATRIX_BYTES:
        arguments = " or ".join(f"{name}={group[name]!r}" for name in method.sized_by[stored.name])
        raise ValueError(
            f"{member.rule.name}: the state '{stored.name}' of {member} would have shape {shape} and take {size:,} "
            f"bytes, past the limit of {MOST_MATRIX_BYTES:,}: "
            + (f"change {arguments}, " if arguments else "")
            + "cut the parameter with block_size, or give it to another optimizer"
        )


def variants_for_count(
    method: Method, member: Member, values: Values, count: float | None, new: Container[str]
) -> tuple[Variant, ...]:
    """For each of the member's views, the variant of a call that finds this count and creates the state `new`."""
    if method.variant_for_count is None or count is None:
        return ()
    known = {COUNT: count + method.counts} | {key: name in new for key, name in method.new_slots.items()}
    found = tuple(method.variant_for_count(view.variant, values | view.facts | known) for view in member.views)
    return found if len(found) == 1 or len({_totals(method, variant) for variant in found}) == 1 else ()


def _completed(
    view: View, member: Member, method: Method, group: Mapping[str, Any], values: Values, shape: Shape
) -> View:
    facts = view.facts
    for key, fact in method.facts.items():
        if fact.state:
            facts[key] = member.stored_state(fact.state).format.limit(fact.name)
        elif fact.name == "product_eps":
            facts[key] = torch.finfo(member.widths.unit).eps
    if any(check.uses_shape for check in method.checks):
        label = f"{member}, in chunks of shape {shape}" if member.chunking else str(member)
        if (
            len(shape) < 2
            and not member.chunking
            and any(check.is_assertion for check in method.checks if check.uses_shape)
        ):
            label += ". optdsl.optim.Auto and create_optimizer give such parameters to another rule"
        hyperparameters.check(member.rule, method, group, values | facts, assertions=False, parameter=label)
    return view._replace(variant=method.variant_of(values | facts))


def _totals(method: Method, variant: Variant) -> tuple[bool, ...]:
    """Which totals a variant takes. The chunks of one parameter must agree on that."""
    return tuple(total.when(variant) for total in method.totals)


def check_groups(
    rule: Rule, groups: Groups, *, assertions: bool = True, first_index: int = 0, owners: Owners | None = None
) -> list[Member]:
    """Run every method's checks on the groups and their parameters. Returns the members as the step sees them."""
    members = []
    for method in reversed(rule.methods):
        answers = Reader(rule, method).read(groups, assertions=assertions)
        with torch.no_grad():
            members = list(describe(rule, method, groups, answers, first_index, owners))
    return members


def check_last_group(rule: Rule, groups: Groups) -> None:
    """Check a group that has just been added. The earlier groups agree with each other, so the first stands for all."""
    check_groups(rule, groups[-1:], first_index=sum(len(group["params"]) for group in groups[:-1]))
    for name in (name for method in rule.methods for name in method.shared_from):
        hyperparameters.check_agreement(rule, name, {i: groups[i].get(name, False) for i in (0, len(groups) - 1)})
