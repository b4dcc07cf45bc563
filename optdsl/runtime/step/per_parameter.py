"""Steps an optimizer's parameters one at a time, each at a cost that does not depend on how many there are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from optdsl.runtime.params.describe import check_groups
from optdsl.runtime.params.hazards import StorageWarning
from optdsl.runtime.params.owners import Owners
from optdsl.runtime.rule.description import Groups, Rule, States
from optdsl.runtime.step.backend_choice import BackendChooser
from optdsl.runtime.step.bucketing import Bucket
from optdsl.runtime.step.sparse import make_stepper
from optdsl.runtime.step.stepper import Stepper

_Place = tuple[int, int, int]  # a parameter's group, its position in that, and its index among all parameters


class PerParameter:
    """Gives each parameter a stepper of its own, which is shown a group with nothing else in it."""

    def __init__(
        self, rule: Rule, chooser: BackendChooser, warning: StorageWarning, on_new_parameters: Callable[[], None]
    ) -> None:
        self.on_new_parameters = on_new_parameters
        self.backends_used: set[str] = set()  # in the step so far
        self._rule, self._chooser, self._warning = rule, chooser, warning
        self._steppers: dict[torch.Tensor, tuple[_Place, Stepper]] = {}
        self.stepped: dict[_Place, list[Bucket]] = {}  # in the step so far
        self._last_step = dict(self.stepped)

    def follow(self, groups: Groups) -> None:
        """Take note of the parameters as they are now."""
        if self._rule.matrix_states:  # deals the matrices out while all are in view, and each keeps its owner
            check_groups(self._rule, groups, assertions=False, owners=Owners(self._chooser.options.replica_group))
        former, self._steppers = self._steppers, {}
        for number, group in enumerate(groups):
            for position, param in enumerate(group["params"]):
                place, known = (number, position, len(self._steppers)), former.get(param)
                if known is None or known[0] != place:
                    stepper = make_stepper(self._rule, self._rule.step, self._chooser, None, place[2], self._warning)
                    known = place, stepper
                self._steppers[param] = known

    def forget(self) -> None:
        self.stepped = {}  # a load ends the step
        for _, stepper in self._steppers.values():
            stepper.forget()

    def step(self, param: torch.Tensor, groups: Groups, states: States) -> bool:
        """Step `param` and return True, or return False if it is not one of the optimizer's parameters."""
        if (known := self._steppers.get(param)) is None:
            return False
        place, stepper = known
        group, position = groups[place[0]], place[1]
        alone = group | {"params": [param], "param_names": group.get("param_names", ())[position : position + 1]}
        outcome = stepper.run([alone], states)
        self.stepped[place] = outcome.buckets
        self.backends_used |= outcome.backends
        return True

    def end_step(self) -> None:
        self._last_step, self.stepped, self.backends_used = self.stepped, {}, set()

    def buckets(self) -> list[Bucket]:
        """The buckets of the step so far, or else of the last one, joined as an ordinary step would have them."""
        joined: dict[tuple[Any, ...], Bucket] = {}
        for (number, _, _), buckets in sorted((self.stepped or self._last_step).items()):
            for bucket in buckets:
                like = joined.setdefault((bucket.work, bucket.reason), replace(bucket, members=[]))
                like.members += [replace(member, group=number) for member in bucket.parameters]
        return list(joined.values())
