"""Inspects every tensor of a step, refuses what cannot work, and sorts the parameters into buckets.

Nothing here changes the optimizer. It runs again whenever a tensor or a variant has changed.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from optdsl.interface import GRADIENT_COLUMN, PARAMETER_COLUMN
from optdsl.runtime.backend import chunk_rows
from optdsl.runtime.backend.runner import Backend, Work
from optdsl.runtime.distributed.gradients import with_zero_gradients
from optdsl.runtime.eager.runner import EAGER
from optdsl.runtime.params import dtensor, shapes, state, strides
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.state import Missing
from optdsl.runtime.params.storage import FLOAT_DTYPES, Format, Order, Stored
from optdsl.runtime.rule.description import Method, States
from optdsl.runtime.rule.hyperparameters import Answers
from optdsl.runtime.step.backend_choice import BackendChooser, layout_obstacle
from optdsl.runtime.step.counts import Counts, variants_at
from optdsl.runtime.step.waves import assign_waves


class SparseGradientError(RuntimeError):
    """A gradient is sparse. The stepper of a rule that takes such gradients catches this."""


@dataclass
class Bucket:
    """Members that one runner updates together, whatever their groups, with its back end and the reason for that."""

    work: Work
    backend: Backend
    reason: str
    members: list[Member] = field(default_factory=list)  # a kernel's has one for each run of a parameter's chunks

    @property
    def parameters(self) -> list[Member]:
        """The members of the whole parameters. Where its chunks differ, several buckets may have one."""
        return list(dict.fromkeys(member.whole for member in self.members))


@dataclass
class Bucketing:
    """The result of looking at all of an optimizer's parameters."""

    members: list[Member]  # also members in no bucket, since every rank must lay a collective out alike
    buckets: list[Bucket]
    missing: list[Missing]


def takes_part(method: Method, param: torch.Tensor, states: States) -> bool:
    return param.grad is not None if method.takes_gradient else bool(states.get(param))


def sort_into_buckets(
    method: Method,
    members: list[Member],
    states: States,
    answers: Answers,
    chooser: BackendChooser,
    expected: Container[int],
    counts: Counts,
) -> Bucketing:
    """Inspect and sort the members. Those whose ids are `expected` get a bucket even without a gradient."""
    missing: list[Missing] = []
    present = (
        m for m in members if not m.is_dormant and (takes_part(method, m.param, states) or id(m.param) in expected)
    )
    uncounted = {key for key, count in counts.items() if count == 0} if method.decomposes_at_times else ()
    tensors = {m: _inspect(m, method, states.get(m.param, {}), missing, id(m.param) in uncounted) for m in present}
    for member in members if counts else ():
        member.use_count_variants(variants_at(method, member, answers, counts[id(member.param)], member.new))
    assign_waves(method, members, group.size() if (group := chooser.options.replica_group) else 1)
    if counts and method.counts and method.decomposes_at_times:
        # A zero gradient has no directions to decompose. Its member gets state, and waits for a gradient that has.
        starting = [
            m
            for m in tensors
            if "step" in m.new and m.param.grad is not None and any(map(method.decomposes, m.variants))
        ]
        for member in with_zero_gradients(starting, members):
            del tensors[member]
    only_read = {GRADIENT_COLUMN} if method.counts else {GRADIENT_COLUMN, state.STEP.column}
    written = ((t, m) for m, columns in tensors.items() for column, t in columns.items() if column not in only_read)
    overlapping = set(strides.sharing_memory(written))
    for member in overlapping:
        member.shares_memory = True
    buckets = _fill_buckets(method, tensors, {}, answers, chooser)
    # Eager takes a parameter's chunks together, so they all go there if one of them has found no kernel.
    if left := {m.parent: each.reason for each in buckets if each.backend is EAGER for m in each.members if m.parent}:
        buckets = _fill_buckets(method, tensors, left, answers, chooser)
    return Bucketing(members, buckets, missing)


def _fill_buckets(
    method: Method,
    tensors: dict[Member, dict[int, torch.Tensor]],
    obstacles: dict[Member, str],
    answers: Answers,
    chooser: BackendChooser,
) -> list[Bucket]:
    buckets: dict[tuple[Any, ...], Bucket] = {}
    forms: dict[int, int] = {}  # by the id of a member's `stored`: a number for it, whatever its shapes
    numbers: dict[tuple[Stored, ...], int] = {}
    for member, columns in tensors.items():
        swept = [stored for stored in member.stored if stored.is_swept]
        is_coded = any(stored.format.code for stored in swept)
        if id(member.stored) not in forms:
            outline = tuple(replace(stored, shape=None) for stored in member.stored)
            forms[id(member.stored)] = numbers.setdefault(outline, len(numbers))
        runs = obstacles.get(member) or chunk_rows.placed_runs(member, bool(method.identity_slot))
        obstacle, runs = (runs, [member]) if isinstance(runs, str) else (None, runs)
        # Blocks share their stacks with the matrices that are small enough to stay whole, so those need one kernel.
        may_have_blocks = member.options.block_size and method.has_torch_code and len(member.shape) > 1
        has_gaps = bool(may_have_blocks) or any(run.gaps != strides.Gaps() for run in runs)
        needs_rows = is_coded or any(_needs_rows(method, run) for run in runs)
        in_rows = needs_rows or has_gaps
        obstacle = obstacle or layout_obstacle(method, member, columns, in_rows)
        if member.shares_memory and not obstacle:
            obstacle = "it shares memory with another parameter or state"
        gradient_dtype = columns[GRADIENT_COLUMN].dtype.to_real() if method.takes_gradient else None
        key: tuple[Any, ...] = (member.device, member.dtype, gradient_dtype, forms[id(member.stored)])
        key += (member.options.maximize, member.widths, in_rows, has_gaps, member.sharding is None, obstacle)
        for run in [member] if obstacle else runs:
            order = "plain" if obstacle else _order(method, run, needs_rows)
            own = (*key, run.wave, run.variants, run.sharding is None, run.chunking is None, order)
            if own not in buckets:
                formats = _formats(swept, gradient_dtype, order, has_gaps)
                work = Work(member.rule, method, run.variant, member.device, formats, in_rows, member.widths)
                buckets[own] = Bucket(work, EAGER, obstacle or "")
            buckets[own].members.append(run)
    for bucket in buckets.values():
        if not bucket.reason:
            values = answers.of_group(bucket.members[0].group)
            bucket.backend, bucket.reason = chooser.choose(bucket.work, bucket.members, values)
        if method.has_torch_code:  # neighbours of one shape share their matrix products
            bucket.members.sort(key=lambda m: (m.shape, m.is_transposed, m.owner or 0, m.whole.numel, m.whole.shape))
    return list(buckets.values())


def _needs_rows(method: Method, member: Member) -> bool:
    """Torch code needs no rows of the sweeps if it finds each matrix, or its transpose, in the order of memory."""
    if not method.sweeps_flat(member.variant):
        return method.needs_axes(member.variant)
    matrix = shapes.viewed(member.shape, member.rule.matrix_view)[-2:]
    if member.transposition:
        return member.transposition != matrix
    return not (member.place or member.local_param.is_contiguous())  # a chunk has been looked at already


def _order(method: Method, member: Member, in_rows: bool) -> Order:
    """How a kernel must meet the tensors that lie as the parameter does. For most work their order is no matter."""
    if not member.transposition:
        return "plain"
    if in_rows or method.identity_slot or member.transposition[0] == 1:
        return "gathered"
    return "renumbered" if any(stored.format.is_random for stored in member.stored) else "plain"


def _formats(
    swept: list[Stored], gradient_dtype: torch.dtype | None, order: Order, has_gaps: bool
) -> tuple[tuple[int, Format], ...]:
    formats = {stored.column: stored.format for stored in swept}
    formats |= {GRADIENT_COLUMN: Format(gradient_dtype)} if gradient_dtype and gradient_dtype in FLOAT_DTYPES else {}
    others = {stored.column for stored in swept if stored.domain != "elements"}
    return tuple(
        (column, form if column in others else replace(form, order="plain" if form.code else order, has_gaps=has_gaps))
        for column, form in formats.items()
    )


def _inspect(
    member: Member, method: Method, entries: Mapping[str, Any], missing: list[Missing], is_uncounted: bool
) -> dict[int, torch.Tensor]:
    """Returns the local tensors that the step will use as they are, by column. The others join `missing`."""
    param = member.local_param
    tensors = {PARAMETER_COLUMN: param}
    if strides.has_lost_storage(param):
        raise RuntimeError(f"{member.rule.name}: {member} has no storage: it was freed")
    if method.takes_gradient:
        tensors[GRADIENT_COLUMN] = param if member.param.grad is None else _checked_gradient(member)
    missing += (own := find_missing(member, entries, is_uncounted))
    for stored in (*member.stored, state.STEP):
        if entries and all(stored is not each.wanted for each in own):
            seen = state.oriented(member, stored, entries)
            tensors |= {column: dtensor.local(seen[key]) for column, key in stored.keys.items()}
    return tensors


def find_missing(member: Member, entries: Mapping[str, Any], is_uncounted: bool = False) -> list[Missing]:
    """The state that a step cannot use as it is, checked. It notes in `member.new` which of that is yet to start."""
    missing = []
    for stored in (*member.stored, state.STEP):
        is_unused = bool(entries) and state.is_unused(stored, entries, is_uncounted)
        if (stored.keys or entries) and (is_unused or not entries or not state.is_ready(member, stored, entries)):
            is_reset = entries.get(stored.name, True) is None  # assigned beside the codes that it replaces
            if found := None if is_reset and stored.format.code else state.find(stored, entries):
                state.check(member, found, entries)
            missing.append(Missing(member, stored, None if is_unused else found))
    member.new = frozenset(each.wanted.name for each in missing if each.found is None)
    return missing


def _checked_gradient(member: Member) -> torch.Tensor:
    gradient = member.param.grad
    assert gradient is not None
    if gradient.layout is not torch.strided:
        raise SparseGradientError(
            f"{member.rule.name}: the gradient of {member} is sparse; use a dense one, such as that of "
            "nn.Embedding(sparse=False), or a rule that takes it, as the manual's page on options lists"
        )
    if gradient.shape != member.stored_shape:
        fault = f"has shape {tuple(gradient.shape)}"
    elif gradient.device != member.device:
        fault = f"is on {gradient.device}, and the parameter on {member.device}"
    elif gradient.is_complex() != member.dtype.is_complex or not (
        gradient.is_floating_point() or gradient.is_complex()
    ):
        fault = f"has dtype {gradient.dtype}, and the parameter {member.dtype}"
    elif dtensor.is_sharded(gradient) != (member.sharding is not None):
        fault = "must be a DTensor exactly if the parameter is"
    elif strides.has_lost_storage(part := member.oriented(member.local_gradient())):
        fault = "has no storage: it was freed"
    elif part.shape != member.local_shape:
        fault = f"has a local shard of shape {tuple(part.shape)}, and the parameter one of {member.local_shape}"
    else:
        return part  # type: ignore[no-any-return]
    raise RuntimeError(f"{member.rule.name}: the gradient of {member} {fault}")
