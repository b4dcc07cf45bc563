"""Runs one method of a rule over parameter groups: `Stepper.open` checks a step, and `Stepper.take` runs it."""

from collections import ChainMap
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch

from optdsl.runtime import commit
from optdsl.runtime.backend import capture
from optdsl.runtime.backend.failures import Failures
from optdsl.runtime.backend.runner import Call, Work
from optdsl.runtime.checkpoint.outline import TAG
from optdsl.runtime.distributed import engines
from optdsl.runtime.distributed.engine_guard import RuleGuard
from optdsl.runtime.distributed.gradients import GradientAligner
from optdsl.runtime.params import dtensor
from optdsl.runtime.params.describe import describe, offload
from optdsl.runtime.params.hazards import StorageWarning
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.owners import Owners
from optdsl.runtime.params.refusals import refuse_defaults
from optdsl.runtime.rule.description import Groups, Method, Rule, States, Values
from optdsl.runtime.rule.hyperparameters import Answers, Reader
from optdsl.runtime.step import group_state
from optdsl.runtime.step.backend_choice import BackendChooser
from optdsl.runtime.step.bucketing import Bucket, Bucketing, sort_into_buckets, takes_part
from optdsl.runtime.step.counts import Counts, count_along, read_counts
from optdsl.runtime.step.floor import FloorWatch
from optdsl.runtime.step.prepared import BoundStep, PreparedStep, Tensors
from optdsl.runtime.step.supplies import Supplies

_MOST_KEPT = 8  # prepared steps that are kept for the variants of other counts


class GradientPolicy(NamedTuple):
    """What happens to gradients as they are loaded, and the loss that they are of."""

    factor: torch.Tensor | float = 1.0
    max_norm: float | None = None
    skip: torch.Tensor | None = None  # GradScaler's `found_inf`
    loss: Any = None


class Outcome(NamedTuple):
    """What a step did."""

    buckets: list[Bucket]  # none if it was skipped
    backends: frozenset[str]
    gradient_norm: torch.Tensor | None  # after the policy's factor, before clipping


class OpenStep(NamedTuple):
    """A step that has been checked and has all its memory. It has not changed the optimizer, and need never run."""

    groups: Groups
    states: States
    prepared: PreparedStep
    bound: BoundStep
    counts: Counts
    written: list[torch.Tensor]  # those whose version counters it must raise
    write_back: Call | None = None  # of a step on copies: see `step/sparse.py`


AS_THEY_ARE = GradientPolicy()
ONLY_MEASURING = GradientPolicy()  # for a step that is opened to measure its gradients, and is never taken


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
        self.reader = Reader(rule, method)
        self._aligner = GradientAligner(rule.name)
        self.guard = RuleGuard(rule, method, process_group, TAG)
        self.supplies: Supplies | None = None  # if the rule takes the loss or Given state
        self._prepared: PreparedStep | None = None
        self._for_other_counts: list[PreparedStep] = []  # the latest first
        self._captured: set[BoundStep] = set()  # kept alive, since a CUDA graph goes on using their tables

    def run(self, groups: Groups, states: States, policy: GradientPolicy = AS_THEY_ARE) -> Outcome:
        """Open a step and take it. Call it within `Integrity.change`, and with gradients off."""
        return self.take(self.open(groups, states, policy), policy)

    def open(self, groups: Groups, states: States, policy: GradientPolicy = AS_THEY_ARE) -> OpenStep:
        """Check, prepare if anything changed, and take the scratch. Pass the result to `take` or to `close`."""
        if self._method.takes_gradient and (self._prepared is None or self._prepared.is_sharded):
            with self._aligner.aligned(groups):
                return self._open(groups, states, policy)
        return self._open(groups, states, policy)

    def _open(self, groups: Groups, states: States, policy: GradientPolicy) -> OpenStep:
        answers, shared = self.reader.read(groups), group_state.read(self._rule, self._method, groups)
        prepared, tensors, counts = self._prepare(groups, states, answers, shared, policy)
        if policy.max_norm is not None:  # only now does the guard know an engine's process group
            self.guard.check_clipping(groups)
        bound = prepared.bind(tensors)
        if self.supplies and policy is not ONLY_MEASURING:
            self.supplies.check(self._method, bound.members, states, policy.loss)
        if self._floor:
            self._floor.look_if_due(bound.members, states, policy.skip)
        written = prepared.start(tensors, answers, shared)
        bound.scratch.allocate()
        return OpenStep(groups, states, prepared, bound, counts, written)

    def take(self, step: OpenStep, policy: GradientPolicy) -> Outcome:
        """Run the step's calls, and commit. The optimizer is untouched until one of the calls stores."""
        _, states, prepared, bound, _, written, _ = step
        inputs, factor, norm = prepared.inputs, policy.factor, None
        if self.supplies:
            with_new = ChainMap(prepared.new_state, states)
            inputs.shared |= self.supplies.deliver(self._method, bound.members, with_new, policy.loss)
        if policy.max_norm is not None:
            factor, norm = _clipped(bound.gradient_norm(), factor, policy.max_norm)
        skip = policy.skip if bound.obeys_skip and not prepared.new_state else None
        if skip is None and policy.skip is not None and bool(policy.skip):
            self.close(step)
            return Outcome([], frozenset(), norm)

        inputs.gradient_factor, inputs.skip = factor, skip
        torch.autograd.graph.increment_version(written)
        written.clear()  # dropping references is cheapest before the kernels evict these objects from the caches
        if self._method.has_torch_code:
            with (failures := Failures(ChainMap(prepared.new_state, states))).undone():
                bound.calls.run()
            self._commit(step, failures.params)
        else:
            bound.calls.run()
            self._commit(step, ())
        return Outcome(bound.buckets, bound.backends, norm)

    def _commit(self, step: OpenStep, failed: Container[int]) -> None:
        """`failed` has the ids of the parameters that sat the step out."""
        groups, states, prepared, bound, counts, _, write_back = step
        commit.hold_signals()  # where no runner has stored, as on a rank without parameters, this is the first change
        if prepared.new_state:
            prepared.hand_over_state(states)
        if counts and self._method.counts:
            count_along(counts, [m.param for m in bound.members if not failed or id(m.param) not in failed], states)
        if self._method.update_shared and bound.has_members_anywhere():
            answers, in_place = prepared.inputs.answers, bool(self._captured)
            values = answers.unanswered | answers.columns | prepared.inputs.shared | bound.totals
            group_state.update(self._rule, self._method, groups, values, bound.has_members_anywhere, in_place)
        if self.supplies:
            self.supplies.mark_as_used(self._method, bound.members)
        if self._floor:
            self._floor.steps += 1
        if write_back:
            write_back()
        self.close(step)
        if not self._method.counts:  # a further method may be called between two forward passes
            engines.drop_copies_of_weights(prepared.is_sharded)
        if failed:
            self.forget()  # state that this step was to start is new in the next

    def close(self, step: OpenStep) -> None:
        """Free the step's scratch and tensors, and keep what it prepared."""
        step.prepared.finish()
        if "triton" in step.bound.backends and capture.is_capturing():
            self._captured.add(step.bound)
        if not step.prepared.new_state:  # otherwise it was prepared for state that the optimizer never got
            self._prepared = step.prepared

    def has_shards(self, groups: Groups) -> bool:
        """Whether opening a step may take all ranks."""
        if self._prepared:
            return self._prepared.is_sharded
        return any(dtensor.is_sharded(param) for group in groups for param in group["params"])

    def check_settings(self, groups: Groups, states: States, loss: Any) -> None:
        """The part of `open` that refuses bad hyperparameters and missing supplies. It needs no other rank."""
        answers = self.reader.read(groups)
        if self.supplies:
            members = describe(self._rule, self._method, groups, answers, self._first_index)
            self.supplies.check(self._method, [m for m in members if m.param.grad is not None], states, loss)

    def preview(self, groups: Groups, states: States, expected: Container[int] = ()) -> Bucketing:
        """The buckets that a step would have if the parameters with the ids `expected` had gradients."""
        return self._sort(groups, states, expected, {})

    def forget(self) -> None:
        self._prepared, self._for_other_counts = None, []

    def _is_own(self, member: Member) -> bool:
        """Whether this is one of the optimizer's parameters, and no stand-in for one."""
        return True

    def _prepare(
        self, groups: Groups, states: States, answers: Answers, shared: Values, policy: GradientPolicy
    ) -> tuple[PreparedStep, Tensors, Counts]:
        """The prepared step that fits the optimizer now, its tensors, and the counts if the method branches on them."""
        last, self._prepared = self._prepared, None  # an exception from here on leaves nothing stale behind
        prepared, tensors = last, last.find_tensors(groups, states, answers) if last else None
        counts: Counts = {}
        if self._method.variant_for_count:
            may_skip = policy.skip is not None and not self._rule.matrix_states
            counts = read_counts(groups, states, device_may_skip=may_skip)
        is_first = last is None or tensors is None
        if is_first:
            self._for_other_counts = []
        elif last and counts and not last.count_variants.hold_for(counts, answers):
            prepared, tensors = self._switch(last, groups, states, answers, counts)
        if prepared is None or tensors is None:
            # Keep parameters that have no gradient in this step, so that their return needs no new buckets.
            absent = last.absent(groups, states, answers) if last else ()
            known = counts.copy()
            bucketing = self._sort(groups, states, absent, counts, is_first)
            if self._warning:
                self._warning.check(
                    self._method, (m for bucket in bucketing.buckets for m in bucket.parameters), answers
                )
            ranks = self.guard.process_group, self._chooser.options.replica_group
            prepared = PreparedStep(self._rule, self._method, bucketing, groups, states, answers, *ranks)
            tensors = prepared.look(states)
            assert tensors is not None
            if counts != known and not prepared.new_state:  # a resumed run must take the step that it would have taken
                prepared.bind(tensors)
                self._prepared = prepared
                return self._prepare(groups, states, answers, shared, policy)
        if prepared.new_state or shared or self._method.has_torch_code:
            self._check_capture(prepared, tensors, shared)
        return prepared, tensors, counts

    def _sort(
        self, groups: Groups, states: States, expected: Container[int], counts: Counts, is_first: bool = False
    ) -> Bucketing:
        answers = self.reader.read(groups)
        self.guard.check(groups, answers)
        owners = Owners(self._chooser.options.replica_group)
        members = list(describe(self._rule, self._method, groups, answers, self._first_index, owners))
        self.guard.tell_ranks_apart(members, self._chooser.options.process_group)
        if self.supplies:
            self.supplies.follow(members, self._chooser.options.replica_group)
        offload(filter(self._is_own, members), self._chooser.options.offload_state)
        if self._method.has_torch_code:  # before a kernel that has yet to be loaded asks for a warm-up, in vain
            self._refuse_captured_decompositions(m for m in members if takes_part(self._method, m.param, states))
        # A graph needs the variant for an unknown count, and cannot prepare it. So the first step prepares that one.
        if is_first and counts and self._may_be_captured(members):
            counts.update(dict.fromkeys(counts))  # in place, since the caller counts along with these
        bucketing = sort_into_buckets(self._method, members, states, answers, self._chooser, expected, counts)
        if self._warning and self._method.counts:
            waiting = (each.member for each in bucketing.missing)
            present = dict.fromkeys(
                (*(member for bucket in bucketing.buckets for member in bucket.parameters), *waiting)
            )
            refuse_defaults(self._method, present, self._warning.chunks_settled)
        return bucketing

    def _switch(
        self, last: PreparedStep, groups: Groups, states: States, answers: Answers, counts: Counts
    ) -> tuple[PreparedStep | None, Tensors | None]:
        """Put the last prepared step aside, and take the one for these counts if there is one."""
        found = next((each for each in self._for_other_counts if each.count_variants.hold_for(counts, answers)), None)
        others = enumerate([last, *(each for each in self._for_other_counts if each is not found)])
        self._for_other_counts = [each for i, each in others if i < _MOST_KEPT or each.count_variants.fit_any_count]
        return found, found.find_tensors(groups, states, answers) if found else None

    def _may_be_captured(self, members: list[Member]) -> bool:
        """Whether the members are on a device with graphs, and their settings take no decomposition at any count."""
        variants = {view.variant for member in members if not member.is_dormant for view in member.views}
        return any(capture.has_graphs(m.device) for m in members) and not any(map(self._method.decomposes, variants))

    def _check_capture(self, prepared: PreparedStep, tensors: Tensors, shared: Values) -> None:
        """Refuse a step that a CUDA graph is capturing, and could not replay."""
        # A graph would make new state again at each replay, and has no way to pass on a number from the host.
        numbers = [number for each in shared.values() for number in (each if type(each) is list else [each])]
        must_run_first = prepared.new_state or not all(isinstance(v, torch.Tensor | bool) for v in numbers)
        self._refuse_captured_decompositions(each.bucket.work for each, _ in tensors)
        if must_run_first and any(capture.is_capturing(each.bucket.work.device) for each, _ in tensors):
            raise capture.needs_warm_up(self._rule.name)

    def _refuse_captured_decompositions(self, parts: Iterable[Work | Member]) -> None:
        for part in parts:
            if self._method.decomposes(part.variant) and capture.is_capturing(part.device):
                raise RuntimeError(
                    f"{self._rule.name} cannot be captured in a CUDA graph: it takes a decomposition, whose results "
                    "the host must check. Capture the forward and backward passes, and step outside the graph"
                )


def clipping_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """The factor by which `torch.nn.utils.clip_grad_norm_` would scale the gradients."""
    factor: torch.Tensor = max_norm / (norm + 1e-6)
    return factor.clamp(max=1.0)


def _clipped(norm: torch.Tensor, factor: torch.Tensor | float, max_norm: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The factor that also clips gradients of this norm, and their norm after `factor` alone."""
    factor = factor.to(norm.device) if isinstance(factor, torch.Tensor) else factor
    norm = norm * factor
    return factor * clipping_factor(norm, max_norm), norm
