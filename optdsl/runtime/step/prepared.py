"""Buckets made ready to run: their new state, their runners, and what tells whether they still fit the optimizer."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import torch

from optdsl.runtime import commit
from optdsl.runtime.backend.runner import GRADIENT_SQUARES, Inputs, Runner, as_float64
from optdsl.runtime.backend.stages import OneProcess, run_stages
from optdsl.runtime.backend.torch_code import without_autocast
from optdsl.runtime.distributed.between import ManyProcesses
from optdsl.runtime.eager.runner import EagerRunner
from optdsl.runtime.params import state
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Groups, Method, Rule, States, Values
from optdsl.runtime.rule.hyperparameters import Answers
from optdsl.runtime.step.bucketing import Bucket, Bucketing, takes_part
from optdsl.runtime.step.changes import GroupChanges, Seen, TensorChanges
from optdsl.runtime.step.timing import Timing


@dataclass(eq=False)
class PreparedBucket:
    """A bucket with its runner, and with the check of its tensors."""

    bucket: Bucket
    changes: TensorChanges
    versioned_columns: list[int]  # of the tensors whose version counters the runtime must raise
    _part: "tuple[list[bool], PreparedBucket] | None" = None

    @cached_property
    def runner(self) -> Runner:
        """Made for its first step, since its tables say which state that step creates."""
        return self.bucket.make_runner(self.bucket.work, self.bucket.members)

    def part(self, present: list[bool]) -> "PreparedBucket":
        """The same work for only the members that have a gradient, without inspecting them again."""
        if self._part is None or self._part[0] != present:
            bucket = replace(self.bucket, members=list(compress(self.bucket.members, present)))
            self._part = present, PreparedBucket(bucket, self.changes, self.versioned_columns)
        return self._part[1]


Tensors = list[tuple[PreparedBucket, Seen]]  # the buckets that take part in one step, and the tensors of each


class PreparedStep:
    """All that running a method needs and that lasts from step to step. Any change to the optimizer ends its life."""

    def __init__(
        self, rule: Rule, method: Method, bucketing: Bucketing, groups: Groups, states: States, process_group: Any
    ) -> None:
        self._rule, self._method, self._process_group = rule, method, process_group
        self.sharded = [member for member in bucketing.members if member.sharding]
        self.new_state = state.make_missing(bucketing.missing, states)  # the optimizer gets it at the commit
        self._buckets = list(map(self._prepare, bucketing.buckets))
        self._group_changes = GroupChanges(rule, method, groups, bucketing.members)
        in_buckets = {member for bucket in bucketing.buckets for member in bucket.members}
        self._idle = [member.param for member in bucketing.members if member not in in_buckets]
        placed = [member for member in bucketing.members if member in in_buckets or member.sharding]
        self.timing = Timing(method, placed if method.timed else ())
        variants = {member.variant for member in bucketing.members}
        self._has_totals = any(total.when(variant) for total in method.totals for variant in variants)
        self._waves = sorted({0, *(member.wave for member in bucketing.members)})
        self.running: list[PreparedBucket] = []  # the buckets of the current or the last step
        self._runners: list[Runner] = []
        self._ranks: ManyProcesses | None = None
        self._written: list[torch.Tensor] = []

    def _prepare(self, bucket: Bucket) -> PreparedBucket:
        has_kernel, sample = bucket.make_runner is not EagerRunner, bucket.members[0]
        changes = TensorChanges(bucket.members, self._method.takes_gradient, not self.sharded, has_kernel)
        # torch counts an eager write by itself, but one to a shard is not one to its DTensor.
        written = self._method.stored(bucket.work.variant) if has_kernel or sample.sharding else []
        return PreparedBucket(bucket, changes, [stored.column for stored in sample.stored if stored.name in written])

    def find_tensors(self, groups: Groups, states: States, answers: Answers) -> Tensors | None:
        """This step's tensors, or None if the optimizer has changed since this was prepared."""
        if not self._group_changes.are_same(groups, answers):
            return None
        if self._idle and any(takes_part(self._method, param, states) for param in self._idle):
            return None
        return self.look(states)

    def look(self, states: States) -> Tensors | None:
        """This step's tensors, or None if one has changed."""
        states, tensors = ChainMap(self.new_state, states) if self.new_state else states, []
        for prepared in self._buckets:
            if (seen := prepared.changes.look(states)) is None:
                return None
            if seen.present is None or any(seen.present):
                tensors.append((prepared.part(seen.present) if seen.present else prepared, seen))
        # The order of a new bucketing, so that sums over the model have the same bits after a resume.
        return sorted(tensors, key=lambda pair: pair[0].bucket.members[0].index)

    def absent(self, groups: Groups, states: States, answers: Answers) -> set[int]:
        """The ids of parameters that have no gradient now, and are otherwise as they were."""
        if not self._group_changes.are_same(groups, answers):
            return set()
        return {id(param) for prepared in self._buckets for param in prepared.changes.absent(states)}

    def start(self, tensors: Tensors, answers: Answers, shared: Values) -> None:
        """Give each runner its inputs."""
        running = [prepared for prepared, _ in tensors]
        if running != self.running:
            self.running, self._runners, self._ranks = running, [prepared.runner for prepared in running], None
        if self._ranks is None and (self.sharded or self._process_group):
            self._ranks = ManyProcesses(self._method, self._runners, self.sharded, self._process_group)
        if self._ranks:
            self._ranks.start()
        for prepared, (whole, columns, gradient_pointers, _) in tensors:
            prepared.runner.start(Inputs(columns, gradient_pointers, answers, shared))
            for index in prepared.versioned_columns:
                self._written += whole[index] if whole[index] is columns[index] else whole[index] + columns[index]
        tensors.clear()  # letting go is cheapest now, before the kernels sweep these objects out of the CPU's caches

    def members(self) -> Iterator[Member]:
        """Those of the current or the last step."""
        return (member for runner in self._runners for member in runner.members)

    def _is_joint(self, wave: int) -> bool:
        """Whether some stage needs results of other parameters or ranks."""
        return self._has_totals or bool(self._ranks and self._ranks.joins(wave))

    @property
    def obeys_skip(self) -> bool:
        """Whether the device can call the step off by itself, so that the host need not wait for GradScaler."""
        is_on_host = any(map(self._is_joint, self._waves)) or self.new_state or self._method.update_shared
        return not (is_on_host or self._rule.matrix_states) and all(runner.obeys_skip for runner in self._runners)

    @property
    def has_members_anywhere(self) -> bool:
        return bool(self._runners or (self._ranks and self._ranks.members_anywhere > 0))

    def gradient_norm(self) -> torch.Tensor:
        """Of all gradients on all ranks, before any factor."""
        between = self._ranks or OneProcess()
        for runner in self._runners:
            runner.measure_gradients()
        if self._ranks:
            self._ranks.complete_gradient_norms()
        (squares,) = between.add_up([[runner.total(GRADIENT_SQUARES) for runner in self._runners]])
        return as_float64(squares, getattr(squares, "device", torch.device("cpu"))).sqrt()

    def run(self, factor: torch.Tensor | float, skip: torch.Tensor | None) -> Values:
        """Run the stages, on gradients times `factor`. Returns the totals."""
        torch.autograd.graph.increment_version(self._written)
        self._written = []
        for runner in self._runners:
            runner.inputs.gradient_factor = -factor if runner.members[0].options.maximize else factor
            runner.inputs.skip, runner.inputs.before_storing = skip, commit.begin_storing
        for wave in self._waves:
            totals = self._run_wave(wave, [runner for runner in self._runners if runner.members[0].wave == wave])
        return totals

    def _run_wave(self, wave: int, runners: list[Runner]) -> Values:
        between = self._ranks.for_wave(wave) if self._ranks else OneProcess()
        if self._is_joint(wave):
            return run_stages(self._rule, self._method, runners, between)
        # All kernels go through a stage together, so that none has stored while another's torch code may still fail.
        totals = run_stages(self._rule, self._method, [r for r in runners if not isinstance(r, EagerRunner)], between)
        for runner in runners:
            if isinstance(runner, EagerRunner):
                with without_autocast(runner.work.device):  # it refuses to join tensors of the other 16-bit type
                    runner.run_in_batches()
        return totals

    def finish(self) -> None:
        self._written = []
        for runner in self._runners:
            runner.finish()

    def hand_over_state(self, states: States) -> None:
        """Give the optimizer the state that this step made."""
        state.hand_over(self.new_state, states)
        for member in self.members() if self.new_state else ():
            member.new = frozenset()
        self.new_state = {}
