"""A roster made ready to run: its state created, a runner for each bucket, and the stages that join them."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress
from operator import is_
from typing import Any

import torch

from optdsl.runtime import matrix_owners, state
from optdsl.runtime.collectives import all_reduce
from optdsl.runtime.description import Method, Rule, Values
from optdsl.runtime.eager.runner import EagerRunner
from optdsl.runtime.exchange import GRADIENT_STAGE, Exchange
from optdsl.runtime.hyperparameters import Settings
from optdsl.runtime.members import Member
from optdsl.runtime.options import group_options
from optdsl.runtime.roster import Assignment, Group, Roster, takes_part
from optdsl.runtime.runner import GRADIENT_SQUARES, Inputs, Runner, as_float64
from optdsl.runtime.watch import States, Watch


@dataclass(eq=False)
class Bucket:
    assignment: Assignment
    watch: Watch
    written_columns: list[int]
    _part: "tuple[list[bool], Bucket] | None" = None

    @cached_property
    def runner(self) -> Runner:
        """Made for its first step, since its tables say which state that step creates."""
        return self.assignment.make_runner(self.assignment.work, self.assignment.members)

    def part(self, present: list[bool]) -> "Bucket":
        """The same work for some of the members. They have been checked, so this costs a fraction of a roster."""
        if self._part is None or self._part[0] != present:
            assignment = replace(self.assignment, members=list(compress(self.assignment.members, present)))
            self._part = present, Bucket(assignment, self.watch, self.written_columns)
        return self._part[1]


@dataclass
class Step:
    """The buckets that take part in one step, and the tensors of each."""

    buckets: list[Bucket]
    inputs: list[Inputs]
    written: list[torch.Tensor]


class Schedule:
    def __init__(self, rule: Rule, method: Method, roster: Roster, groups: Sequence[Group]) -> None:
        self._rule = rule
        self._method = method
        sharded = [member for member in roster.everyone if member.sharding]
        self.has_shards = bool(sharded)
        self._all_buckets = [self._bucket(assignment) for assignment in roster.assignments]
        self.buckets = self._all_buckets if sharded else []  # those of the last step; shards never rest
        self._seats = _seats(self.buckets)
        assigned = {member for assignment in roster.assignments for member in assignment.members}
        self._idle = [member.param for member in roster.everyone if member not in assigned]
        self._params = [list(group["params"]) for group in groups]
        self._options = [group_options(rule, group) for group in groups]
        # One parameter for each set of facts in each group is enough to see a variant change.
        self._samples = {(m.group, repr(m.facts)): m for m in roster.everyone}.values()
        self._versions: list[int] = []
        self._has_new_state = bool(roster.pending)
        self._gradient_exchange = Exchange(method, GRADIENT_STAGE, sharded, self._seats)
        self._exchanges = [Exchange(method, stage, sharded, self._seats) for stage in method.stages]
        self._ranks_agree = False  # on which parameters take part in this step
        self._totals = {t.key for t in method.totals if any(t.when(member.variant) for member in self._samples)}
        self._is_coupled = bool(self._totals) or any(self._exchanges)

    @property
    def backends(self) -> set[str]:
        return {bucket.runner.backend for bucket in self.buckets}

    @property
    def obeys_skip(self) -> bool:
        return all(bucket.runner.obeys_skip for bucket in self.buckets) and not self._is_coupled

    def _bucket(self, assignment: Assignment) -> Bucket:
        has_kernel = assignment.make_runner is not EagerRunner
        watch = Watch(assignment.members, self._method.takes_gradient, not self.has_shards, has_kernel)
        names = self._method.stored(assignment.work.variant)
        columns = [stored.column for stored in assignment.members[0].stored if stored.name in names]
        # torch counts an eager write by itself, but one to a shard is not one to its DTensor.
        is_counted = not has_kernel and assignment.members[0].sharding is None
        return Bucket(assignment, watch, [] if is_counted else columns)

    @property
    def has_totals(self) -> bool:
        return bool(self._totals)

    def look(
        self, groups: Sequence[Group], states: States, settings: Sequence[Settings], shared: Values
    ) -> Step | None:
        """This step's tensors, or None if the schedule no longer describes the optimizer."""
        if not self._has_same_groups(groups) or not self._has_same_variants(settings):
            return None
        if self._idle and any(takes_part(self._method, param, states) for param in self._idle):
            return None
        taking_part = []
        for bucket in self._all_buckets:
            if (seen := bucket.watch.look(states)) is None:
                return None
            if seen.present is None or any(seen.present):
                taking_part.append((bucket.part(seen.present) if seen.present else bucket, seen))
        # The order of a new roster, so that sums over the model have the same bits after a resume.
        taking_part.sort(key=lambda pair: pair[0].assignment.members[0].index)
        step = Step([bucket for bucket, _ in taking_part], [], [])
        for bucket, (whole, columns, gradient_pointers, _) in taking_part:
            values = settings[bucket.assignment.group].values
            step.inputs.append(Inputs(columns, gradient_pointers, values | shared if shared else values))
            for column in bucket.written_columns:
                step.written += whole[column] if whole[column] is columns[column] else whole[column] + columns[column]
        return step

    def resting(self, groups: Sequence[Group], states: States, settings: Sequence[Settings]) -> set[int]:
        """The ids of parameters that have no gradient now, and are otherwise as this schedule knows them."""
        if not self._has_same_groups(groups) or not self._has_same_variants(settings):
            return set()
        return {id(param) for bucket in self._all_buckets for param in bucket.watch.resting(states)}

    def _has_same_groups(self, groups: Sequence[Group]) -> bool:
        if [group_options(self._rule, group) for group in groups] != self._options:
            return False
        for group, params in zip(groups, self._params, strict=True):
            if len(group["params"]) != len(params) or not all(map(is_, group["params"], params)):
                return False
        return True

    def _has_same_variants(self, settings: Sequence[Settings]) -> bool:
        versions = [each.version for each in settings]
        if versions != self._versions:
            for member in self._samples:
                values = settings[member.group].values
                if self._method.variant_of(values | member.facts if member.facts else values) != member.variant:
                    return False
            self._versions = versions
        return True

    def _exchange(self, exchange: Exchange) -> None:
        if exchange:
            exchange.run(calls_roll=not self._ranks_agree)
            self._ranks_agree = True

    def start(self, step: Step) -> None:
        self._ranks_agree = False
        if step.buckets != self.buckets:
            self.buckets, self._seats = step.buckets, _seats(step.buckets)
        for bucket, inputs in zip(self.buckets, step.inputs, strict=True):
            bucket.runner.start(inputs)

    def gradient_squares(self, process_group: Any) -> torch.Tensor:
        for bucket in self.buckets:
            bucket.runner.measure_gradients()
        self._exchange(self._gradient_exchange)
        shares = [bucket.runner.total(GRADIENT_SQUARES) for bucket in self.buckets]
        return _add_up([shares], process_group)[0]

    def run(self, step: Step, factor: torch.Tensor | float, skip: torch.Tensor | None, process_group: Any) -> Values:
        """Returns the totals, and under the key "" the number of buckets that they are over, on all ranks."""
        # Now, and not after the kernels have swept these objects out of the CPU's caches.
        torch.autograd.graph.increment_version(step.written)
        step.written.clear()
        totals: Values = {}
        for bucket, inputs in zip(self.buckets, step.inputs, strict=True):
            maximize = self._options[bucket.assignment.group].maximize
            inputs.gradient_factor, inputs.skip, inputs.totals = -factor if maximize else factor, skip, totals
        if self._is_coupled or (process_group and self._method.totals):
            for index in range(len(self._method.stages)):
                self._run_stage(index, totals, process_group)
        else:
            for bucket in self.buckets:
                bucket.runner.run_alone()
        if self._has_new_state:
            for member in self._seats:
                member.new = frozenset()
            self._has_new_state = False
        return totals

    def _run_stage(self, index: int, totals: Values, process_group: Any) -> None:
        stage = self._method.stages[index]
        for bucket in self.buckets:
            bucket.runner.run_stage(index)
        self._exchange(self._exchanges[index])
        if stage.totals:
            runners = [bucket.runner for bucket in self.buckets]
            shares = [[r.total(total.term) for r in runners if total.when(r.work.variant)] for total in stage.totals]
            *sums, totals[""] = _add_up([*shares, [len(runners)]], process_group)
            totals.update(zip((total.key for total in stage.totals), sums, strict=True))
        if stage.torch_code:
            matrix_owners.run_for_all(self._method, stage.torch_code, self._seats)

    def finish(self) -> None:
        for bucket in self.buckets:
            bucket.runner.finish()


def _seats(buckets: list[Bucket]) -> dict[Member, tuple[Runner, int]]:
    return {member: (b.runner, i) for b in buckets for i, member in enumerate(b.assignment.members)}


def _add_up(shares: list[list[Any]], process_group: Any) -> list[torch.Tensor]:
    """The sum of each list, over the ranks of `process_group` too."""
    tensors = (share for share in chain.from_iterable(shares) if isinstance(share, torch.Tensor))
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    sums = [
        sum((as_float64(share, device) for share in terms[1:]), as_float64(terms[0] if terms else 0.0, device))
        for terms in shares
    ]
    if process_group is None:
        return sums
    return list(all_reduce(torch.stack(sums), process_group, "sum"))


def make_pending_state(
    roster: Roster, states: MutableMapping[torch.Tensor, dict[str, Any]]
) -> dict[torch.Tensor, dict[str, Any]]:
    """Returns each changed parameter's former entries. Running out of memory half-way changes nothing."""
    made: dict[torch.Tensor, dict[str, Any]] = {}
    with torch.inference_mode(False), torch.no_grad():
        for member, wanted, found in roster.pending:
            old = states.get(member.param, {})
            entries = made.setdefault(member.param, dict(old))
            for key in state.keys_of(wanted.name) if wanted.key and old else [state.remainder_key(wanted)]:
                entries.pop(key, None)
            entries |= state.convert(member, found, old, wanted) if found else state.create(member, wanted)
    former = {param: dict(states.get(param, {})) for param in made}
    restore_state(made, states)
    return former


def restore_state(
    entries: dict[torch.Tensor, dict[str, Any]], states: MutableMapping[torch.Tensor, dict[str, Any]]
) -> None:
    """In place, because others hold on to a parameter's dict."""
    for param, new in entries.items():
        states.setdefault(param, {}).clear()
        states[param].update(new)
        if not new:
            del states[param]
