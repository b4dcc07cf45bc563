"""Runs a rule's `step_without_gradient` for the parameters that have state, and that a step passes over."""

from itertools import count

import torch

from optdsl.runtime.params import state
from optdsl.runtime.rule.description import Groups, Method, States
from optdsl.runtime.step.bucketing import Bucket
from optdsl.runtime.step.stepper import GradientPolicy, OpenStep, Stepper


class IdleSteps:
    """Shows a stepper only the parameters that are idle in this step. It is opened before the others move."""

    def __init__(self, stepper: Stepper, method: Method) -> None:
        self._stepper, self._method = stepper, method
        self._counts = state.SpareCounts()
        self._step: OpenStep | None = None
        self._lender: torch.Tensor | None = None
        self._borrowers: list[torch.Tensor] = []

    def open(self, groups: Groups, states: States, stepped: list[Bucket], skip: torch.Tensor | None) -> None:
        """A member of `stepped` is not idle, although a backward pass may have used its gradient and freed it."""
        self.close()
        idle = {id(p): p for group in groups for p in group["params"] if p.grad is None and states.get(p)}
        moved = [member.param for bucket in stepped for member in bucket.members] if idle else []
        for param in moved:
            idle.pop(id(param), None)
        if not idle:
            return
        shown, indices = [], count()
        for group in groups:  # an error names a parameter by its place in the whole optimizer
            names = dict(enumerate(group.get("param_names", ())))
            named = [(param, names.get(place, next(indices))) for place, param in enumerate(group["params"])]
            kept = [(param, name) for param, name in named if id(param) in idle]
            shown.append(group | {"params": [param for param, _ in kept], "param_names": [name for _, name in kept]})
        entries: States = {param: dict(states[param]) for param in idle.values()}
        self._lender = moved[0] if moved else None
        self._borrowers = [param for param in entries if moved and self._method.borrows_count(param.itemsize)]
        for param in self._borrowers:
            entries[param]["step"] = self._counts[param.device]
        self._step = self._stepper.open(shown, entries, GradientPolicy(skip=skip))

    def take(self, states: States, skip: torch.Tensor | None) -> None:
        """Call it after the other parameters have stepped."""
        if (step := self._step) is None:
            return
        self._step = None
        for spare in self._counts.values() if self._borrowers and states.get(self._lender) else ():
            spare.copy_(states[self._lender]["step"])
        self._stepper.take(step, GradientPolicy(skip=skip))
        for param in self._borrowers:
            step.states[param]["step"] = states[param]["step"]
        state.hand_over(step.states, states)

    def close(self) -> None:
        if step := self._step:
            self._step = None
            self._stepper.close(step)
