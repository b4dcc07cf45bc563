"""Runs one method of a rule over an optimizer's groups and state, keeping what it can from the last time."""

import math
from collections.abc import Container, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from optdsl.runtime import hyperparameters, shards
from optdsl.runtime.backends import Backends
from optdsl.runtime.description import IsNew, Method, Rule, SharedState, Values
from optdsl.runtime.eager.frame import Frame
from optdsl.runtime.hyperparameters import Settings
from optdsl.runtime.options import Options
from optdsl.runtime.placements import Aligner
from optdsl.runtime.roster import Roster, draw_up, enlist
from optdsl.runtime.runner import as_float64
from optdsl.runtime.schedule import Bucket, Schedule, Step, make_pending_state, restore_state

Groups = Sequence[dict[str, Any]]
States = MutableMapping[torch.Tensor, dict[str, Any]]


@dataclass
class GradientPolicy:
    """What happens to gradients as they are loaded."""

    factor: torch.Tensor | float = 1.0
    found_inf: torch.Tensor | None = None
    max_norm: float | None = None
    measure_only: bool = False
    norm: torch.Tensor | None = None  # the result: after `factor`, before clipping


class Engine:
    """It has no reference to its optimizer, so that dropping the optimizer frees its state at once."""

    def __init__(self, rule: Rule, method: Method, options: Options, backends: Backends, first_index: int = 0) -> None:
        """`first_index`: how many parameters of the optimizer come before those that this engine is shown."""
        self._rule = rule
        self._method = method
        self._options = options
        self._backends = backends
        self._settings: list[Settings] = []
        self._first_index = first_index
        self._aligner = Aligner(rule.name)
        self._schedule: Schedule | None = None
        self._captured: set[Bucket] = set()  # a CUDA graph goes on using their tables

    def _read(self, groups: Groups) -> list[Values]:
        while len(self._settings) < len(groups):
            self._settings.append(Settings(self._rule, self._method))
        del self._settings[len(groups) :]
        if self._method.shared_from and len(groups) > 1:
            hyperparameters.check_agreement(self._rule, self._method, groups)
        return [settings.refresh(group) for settings, group in zip(self._settings, groups, strict=True)]

    def _shared(self, groups: Groups) -> Values:
        shared: Values = {}
        for key, source in self._method.numbers.items() if self._rule.shared_states else ():
            if isinstance(source, SharedState):
                shared[key] = groups[0][source.state]
            elif isinstance(source, IsNew):
                shared[key] = not groups[0]["shared_started"]
        return shared

    def roster(self, groups: Groups, states: States, *, supposed: Container[int] = ()) -> Roster:
        values, shared = self._read(groups), self._shared(groups)
        everyone = list(enlist(self._rule, self._method, groups, values, first_index=self._first_index))
        return draw_up(
            self._method, everyone, states, [each | shared for each in values], self._backends, supposed=supposed
        )

    def check(self, groups: Groups, states: States) -> None:
        """Raise what `run` would raise, and change nothing. Shards are left out: a look at them may need all ranks."""
        self._read(groups)
        schedule = self._schedule
        if schedule and (schedule.has_shards or schedule.look(groups, states, self._settings, self._shared(groups))):
            return
        if not any(shards.is_sharded(param) for group in groups for param in group["params"]):
            self.roster(groups, states)

    def forget(self) -> None:
        self._schedule = None

    def run(self, groups: Groups, states: States, policy: GradientPolicy) -> Schedule | None:
        """Returns the schedule that ran, or None if the step was skipped."""
        if self._method.takes_gradient and (self._schedule is None or self._schedule.has_shards):
            with self._aligner.aligned(groups):
                return self._plan_and_run(groups, states, policy)
        return self._plan_and_run(groups, states, policy)

    def _plan_and_run(self, groups: Groups, states: States, policy: GradientPolicy) -> Schedule | None:
        self._read(groups)
        shared, former = self._shared(groups), {}
        schedule, self._schedule = self._schedule, None  # it is put back only after a step that ended well
        step = schedule.look(groups, states, self._settings, shared) if schedule else None
        if schedule is None or step is None:
            # Those that come and go keep their places, or each return would cost a new roster.
            resting = schedule.resting(groups, states, self._settings) if schedule else ()
            roster = self.roster(groups, states, supposed=resting)
            if roster.pending and policy.found_inf is not None and policy.found_inf.item():
                return None  # creating state would use up its `is_new`
            schedule = Schedule(self._rule, self._method, roster, groups)
            former = make_pending_state(roster, states)
            step = schedule.look(groups, states, self._settings, shared)
            assert step is not None
        try:
            schedule.start(step)
            has_run = self._run(schedule, step, groups, policy, shared)
        except Exception:
            restore_state(former, states)
            raise
        schedule.finish()
        if former and not has_run:
            restore_state(former, states)
            return None
        self._schedule = schedule
        if "triton" in schedule.backends and _is_capturing():
            self._captured.update(schedule.buckets)
        return schedule if has_run else None

    def _run(self, schedule: Schedule, step: Step, groups: Groups, policy: GradientPolicy, shared: Values) -> bool:
        factor, skip, group = policy.factor, policy.found_inf, self._options.process_group
        if policy.max_norm is not None or policy.measure_only:
            policy.norm = schedule.gradient_squares(group).sqrt()
            if isinstance(factor, torch.Tensor):
                factor = factor.to(policy.norm.device)
            policy.norm *= factor
            if policy.max_norm is None:
                return False
            factor = factor * (policy.max_norm / (policy.norm + 1e-6)).clamp(max=1.0)  # as `clip_grad_norm_`
        if skip is not None and (self._method.update_shared or not schedule.obeys_skip):
            if skip.item():
                return False
            skip = None
        totals = schedule.run(step, factor, skip, group)
        if self._method.update_shared and (schedule.buckets or (group and totals.get("", 0) > 0)):
            self._update_shared(groups, self._settings[0].values | shared | totals)
        return True

    def _update_shared(self, groups: Groups, values: Values) -> None:
        assert self._method.update_shared
        values |= {total.key: 0.0 for total in self._method.totals if values[total.key] is math.nan}
        frame = Frame({key: v.item() if isinstance(v, torch.Tensor) and v.is_cpu else v for key, v in values.items()})
        self._method.update_shared(self._method.variant_of(frame.values), frame)
        for name, value in frame.new.items():
            previous = groups[0][name]
            # A graph goes on reading and writing the tensor that it was captured with.
            if isinstance(previous, torch.Tensor) and (self._captured or _is_capturing()):
                frame.new[name] = previous.copy_(value) if isinstance(value, torch.Tensor) else previous.fill_(value)
            elif device := next((v.device for v in frame.values.values() if isinstance(v, torch.Tensor)), None):
                frame.new[name] = as_float64(value, device).clone()
        for group in groups:
            group.update(frame.new, shared_started=True)


def _is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
