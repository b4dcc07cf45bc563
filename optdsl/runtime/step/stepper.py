"""Runs one method of a rule over parameter groups. `Stepper.run` is the whole step."""

from collections import ChainMap
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from optdsl.runtime import commit
from optdsl.runtime.backend import capture
from optdsl.runtime.backend.failures import Failures
from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.backend.runner import as_float64
from optdsl.runtime.checkpoint.outline import TAG
from optdsl.runtime.distributed import engines
from optdsl.runtime.distributed.engine_guard import RuleGuard
from optdsl.runtime.distributed.gradients import GradientAligner
from optdsl.runtime.params import dtensor
from optdsl.runtime.params.describe import describe
from optdsl.runtime.params.hazards import StorageWarning
from optdsl.runtime.params.owners import Owners
from optdsl.runtime.params.refusals import refuse_defaults
from optdsl.runtime.rule.description import Groups, Method, Rule, States, Values, never
from optdsl.runtime.rule.hyperparameters import Answers, Reader
from optdsl.runtime.step.backend_choice import BackendChooser
from optdsl.runtime.step.bucketing import Bucket, Bucketing, sort_into_buckets
from optdsl.runtime.step.floor import FloorWatch
from optdsl.runtime.step.prepared import PreparedBucket, PreparedStep, Tensors
from optdsl.runtime.step.timing import Counts, count_along, read_counts

_MOST_TIMINGS = 8  # prepared steps that are kept for other counts


class GradientPolicy(NamedTuple):
    """What happens to gradients as they are loaded."""

    factor: torch.Tensor | float = 1.0
    max_norm: float | None = None
    skip: torch.Tensor | None = None  # GradScaler's `found_inf`


class Outcome(NamedTuple):
    """What a step did."""

    buckets: list[Bucket]  # none if it was skipped
    gradient_norm: torch.Tensor | None  # after the policy's factor, before clipping


AS_THEY_ARE = GradientPolicy()


class Stepper:
    """Runs one method of a rule over parameter groups, and keeps what it prepared for the next time.

    It has no reference to its optimizer, so that dropping the optimizer frees the state at once.
    """

    def __init__(
        self,
        rule: Rule,
        method: Method,
        chooser: BackendChooser,
        process_group: Any = None,
        first_index: int = 0,
        warning: StorageWarning | None = None,
    ) -> None:
        """`first_index` is the number of the optimizer's parameters that come before those that this is shown."""
        self._rule, self._method, self._chooser = rule, method, chooser
        self._first_index = first_index
        self._warning = warning
        self._floor = FloorWatch(warning) if warning and method.counts and method.takes_gradient else None
        self._reader = Reader(rule, method)
        self._aligner = GradientAligner(rule.name)
        self.guard = RuleGuard(rule, method, process_group, TAG)
        self.owners: Owners | None = None  # of all the optimizer's parameters, if this is shown only some
        self._prepared: PreparedStep | None = None
        self._for_other_counts: list[PreparedStep] = []  # the latest first
        self._captured: set[PreparedBucket] = set()  # kept alive, since a CUDA graph goes on using their tables

    def run(self, groups: Groups, states: States, policy: GradientPolicy = AS_THEY_ARE) -> Outcome:
        """One step. Call it within `Integrity.change`, and with gradients off."""
        with self._aligned(groups):
            # Check, and prepare if anything changed. The optimizer is untouched until the last stage stores.
            answers, shared = self._reader.read(groups), self._shared_state(groups)
            prepared, counts = self._start(groups, states, answers, shared, policy)
            if policy.max_norm is not None:
                self.guard.check_clipping(groups)
            factor, norm = _clipped(prepared, policy)
            skip = policy.skip if prepared.obeys_skip else None
            if skip is None and policy.skip is not None and bool(policy.skip):
                self._finish(prepared)
                return Outcome([], norm)
            if self._floor:
                self._floor.count_step(prepared.members(), states)

            failures = Failures(ChainMap(prepared.new_state, states)) if self._method.has_torch_code else None
            with failures.undone() if failures else nullcontext():
                totals = prepared.run(factor, skip)

            # Commit. Where no runner has stored, as on a rank without parameters, this is the first change.
            commit.hold_signals()
            prepared.hand_over_state(states)
            failed = failures.params if failures else ()
            if counts and self._method.counts:
                count_along(counts, (m for m in prepared.members() if id(m.param) not in failed), states)
            if self._method.update_shared and prepared.has_members_anywhere:
                self._update_shared(groups, answers.of_group(0) | shared | totals)
            self._finish(prepared)
            if not self._method.counts:  # it may be called between two forward passes
                engines.drop_copies_of_weights(are_sharded=bool(prepared.sharded))
            if failed:
                self.forget()  # state that this step was to start is new in the next
            return Outcome([each.bucket for each in prepared.running], norm)

    def gradient_norm(self, groups: Groups, states: States) -> torch.Tensor:
        """The norm of all gradients, on all ranks. It changes nothing."""
        with self._aligned(groups):
            prepared, _ = self._start(groups, states, self._reader.read(groups), self._shared_state(groups), None)
            norm = prepared.gradient_norm()
            self._finish(prepared)
            return norm

    def check(self, groups: Groups, states: States) -> None:
        """Raise what `run` would, and compile its kernels. Shards are left out: a look at them may need all ranks."""
        answers, prepared = self._reader.read(groups), self._prepared
        if prepared and (prepared.sharded or prepared.find_tensors(groups, states, answers) is not None):
            return
        if not any(dtensor.is_sharded(param) for group in groups for param in group["params"]):
            self._sort(groups, states, (), {})

    def preview(self, groups: Groups, states: States, reserved: Container[int]) -> Bucketing:
        """The buckets that a step would have if the parameters with the ids `reserved` had gradients."""
        return self._sort(groups, states, reserved, {})

    def _sort(self, groups: Groups, states: States, reserved: Container[int], counts: Counts) -> Bucketing:
        answers = self._reader.read(groups)
        self.guard.check(groups, answers)
        members = list(describe(self._rule, self._method, groups, answers, self._first_index, self.owners))
        self.guard.tell_ranks_apart(members)
        bucketing = sort_into_buckets(self._method, members, states, answers, self._chooser, reserved, counts)
        if self._warning and self._method.counts:
            waiting = (each.member for each in bucketing.missing)
            present = dict.fromkeys((*(member for bucket in bucketing.buckets for member in bucket.members), *waiting))
            refuse_defaults(self._method, present, self._warning.chunks_settled)
        return bucketing

    def forget(self) -> None:
        self._prepared, self._for_other_counts = None, []

    def _aligned(self, groups: Groups) -> AbstractContextManager[None]:
        may_have_shards = self._method.takes_gradient and (self._prepared is None or self._prepared.sharded)
        return self._aligner.aligned(groups) if may_have_shards else nullcontext()

    def _start(
        self, groups: Groups, states: States, answers: Answers, shared: Values, policy: GradientPolicy | None
    ) -> tuple[PreparedStep, Counts]:
        """Also returns the counts, if it had to read them one by one. Without a `policy`, no stage is going to run."""
        last, self._prepared = self._prepared, None  # an exception from here on leaves nothing stale behind
        prepared, tensors = last, last.find_tensors(groups, states, answers) if last else None
        counts: Counts = {}
        if policy and self._method.timed and not (last and tensors and last.timing.surely_holds(states, answers)):
            may_skip = policy.skip is not None and not self._rule.matrix_states
            counts = read_counts(groups, states, device_may_skip=may_skip)
        if last is None or tensors is None:
            self._for_other_counts = []
            counts = dict.fromkeys(counts) if counts and self._may_be_captured(groups) else counts
        elif counts and not last.timing.holds(counts, answers):
            prepared, tensors = self._switch(last, groups, states, answers, counts)
        if prepared is None or tensors is None:
            # Keep parameters that have no gradient in this step, so that their return needs no new buckets.
            bucketing = self._sort(groups, states, last.absent(groups, states, answers) if last else (), counts)
            if self._warning:
                self._warning.check(self._method, (m for bucket in bucketing.buckets for m in bucket.members), answers)
            prepared = PreparedStep(self._rule, self._method, bucketing, groups, states, self.guard.process_group)
            tensors = prepared.look(states)
            assert tensors is not None
        if self._method.has_torch_code:
            self._refuse_capture_of_decompositions(tensors)
        # A graph would make this state again at each replay, and has no way to pass on a number from the host.
        must_run_first = prepared.new_state or not all(isinstance(v, torch.Tensor | bool) for v in shared.values())
        if must_run_first and any(capture.is_capturing(each.bucket.work.device) for each, _ in tensors):
            raise capture.needs_warm_up(self._rule.name)
        prepared.start(tensors, answers, shared)
        return prepared, counts

    def _switch(
        self, last: PreparedStep, groups: Groups, states: States, answers: Answers, counts: Counts
    ) -> tuple[PreparedStep | None, Tensors | None]:
        """Put the last prepared step aside, and take the one for these counts if there is one."""
        found = next((other for other in self._for_other_counts if other.timing.holds(counts, answers)), None)
        others = [last, *(other for other in self._for_other_counts if other is not found)]
        self._for_other_counts = [each for i, each in enumerate(others) if i < _MOST_TIMINGS or each.timing.is_blind]
        return found, found.find_tensors(groups, states, answers) if found else None

    def _may_be_captured(self, groups: Groups) -> bool:
        """A graph needs the variant for an unknown count, and cannot prepare it. So the first step takes that one."""
        has_decompositions = any(code.decomposes is not never for code in self._method.torch_codes)
        return not has_decompositions and any(param.is_cuda for group in groups for param in group["params"])

    def _refuse_capture_of_decompositions(self, tensors: Tensors) -> None:
        for work in (each.bucket.work for each, _ in tensors):
            if self._method.decomposes(work.variant) and capture.is_capturing(work.device):
                raise RuntimeError(
                    f"{self._rule.name} cannot be captured in a CUDA graph: it takes a decomposition, whose results "
                    "the host must check. Capture the forward and backward passes, and step outside the graph"
                )

    def _finish(self, prepared: PreparedStep) -> None:
        prepared.finish()
        if any(each.runner.backend == "triton" for each in prepared.running) and capture.is_capturing():
            self._captured.update(prepared.running)
        if not prepared.new_state:  # or it was prepared for state that the optimizer never got
            self._prepared = prepared

    def _shared_state(self, groups: Groups) -> Values:
        if not self._rule.shared_states:
            return {}
        return self._method.shared_values(groups[0], is_new=not groups[0]["shared_started"])

    def _update_shared(self, groups: Groups, values: Values) -> None:
        assert self._method.update_shared
        frame = Frame({key: v.item() if isinstance(v, torch.Tensor) and v.is_cpu else v for key, v in values.items()})
        self._method.update_shared(self._method.variant_of(frame.values), frame)
        for name, value in frame.new.items():
            previous = groups[0][name]
            # A graph goes on reading and writing the tensor that it was captured with.
            if isinstance(previous, torch.Tensor) and (self._captured or capture.is_capturing()):
                frame.new[name] = previous.copy_(value) if isinstance(value, torch.Tensor) else previous.fill_(value)
            elif device := next((v.device for v in frame.values.values() if isinstance(v, torch.Tensor)), None):
                frame.new[name] = as_float64(value, device).clone()
        for group in groups:
            group.update(frame.new, shared_started=True)


def clipping_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """That of `torch.nn.utils.clip_grad_norm_`."""
    factor: torch.Tensor = max_norm / (norm + 1e-6)
    return factor.clamp(max=1.0)


def _clipped(prepared: PreparedStep, policy: GradientPolicy) -> tuple[torch.Tensor | float, torch.Tensor | None]:
    """The factor on all gradients, and their norm if that had to be measured."""
    if policy.max_norm is None:
        return policy.factor, None
    norm = prepared.gradient_norm()
    factor = policy.factor.to(norm.device) if isinstance(policy.factor, torch.Tensor) else policy.factor
    norm = norm * factor
    return factor * clipping_factor(norm, policy.max_norm), norm
