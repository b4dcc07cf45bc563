"""Notices a training loop that never calls a method without which the rule is another one."""

import torch

from optdsl.runtime.backend import capture
from optdsl.runtime.params import dtensor, state
from optdsl.runtime.rule.description import Rule, States


class AwaitedCalls:
    """The methods that an optimizer has yet to be asked for, each with the number of steps that it may wait."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self.steps = rule, 0  # each step of the optimizer adds one
        self.methods = dict(rule.followed.needs_calls)

    def check(self, states: States) -> None:
        """Raise if a method is overdue. Call it before a step stores."""
        overdue = [name for name, steps in self.methods.items() if self.steps >= steps]
        for name in overdue if states and not capture.is_capturing() else ():
            if not self._has_left_its_mark(name, states):  # it may have been called before a checkpoint
                raise RuntimeError(
                    f"{self._rule.name} has taken {self.steps} steps without a call of optimizer.{name}(), and is "
                    f"another rule without it. Call it within the first {self.methods[name]} steps, and from time to "
                    "time after them, while the parameters have gradients"
                )
            del self.methods[name]

    def _has_left_its_mark(self, name: str, states: States) -> bool:
        keys = [key for own in self._rule.by_name[name].mentions for key in state.keys_of(own)]
        values = (entries.get(key) for entries in states.values() for key in keys)
        return any(dtensor.local(value).any() for value in values if isinstance(value, torch.Tensor))
