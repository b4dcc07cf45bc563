"""Runs a rule's `step_without_gradient` for the parameters that have state, and that a step has passed over."""

import torch

from optdsl.interface import WITHOUT_GRADIENT
from optdsl.runtime.params import state
from optdsl.runtime.rule.description import Groups, Rule, States, never
from optdsl.runtime.step.bucketing import Bucket
from optdsl.runtime.step.stepper import GradientPolicy, Stepper


class IdleSteps:
    """Shows a stepper only the parameters that are idle in this step."""

    def __init__(self, stepper: Stepper, rule: Rule) -> None:
        self._stepper = stepper
        self._reads_count = rule.by_name[WITHOUT_GRADIENT].reads_step is not never
        self._counts = state.SpareCounts()

    def run(self, groups: Groups, states: States, stepped: list[Bucket], skip: torch.Tensor | None) -> None:
        """Run the method on idle parameters. Those in `stepped` lack a gradient only because backward has used it."""
        idle = [[p for p in group["params"] if p.grad is None and states.get(p)] for group in groups]
        if not any(idle):
            return
        moved = {id(member.param): member.param for bucket in stepped for member in bucket.members}
        idle = [[param for param in params if id(param) not in moved] for params in idle]
        shown = [group | {"params": params, "param_names": ()} for group, params in zip(groups, idle, strict=True)]
        entries: States = {param: dict(states[param]) for params in idle for param in params}

        # The count picks the bits of stochastic rounding, and an idle parameter's stands still. So it borrows one.
        borrowing = [param for param in entries if param.itemsize == 2 and moved and not self._reads_count]
        for param in borrowing:
            entries[param]["step"] = self._counts[param.device]
        for count in self._counts.values() if borrowing else ():
            count.copy_(states[next(iter(moved.values()))]["step"])
        self._stepper.run(shown, entries, GradientPolicy(skip=skip))
        for param in borrowing:
            entries[param]["step"] = states[param]["step"]
        state.hand_over(entries, states)
