"""Steps an optimizer's parameters one at a time, each at a cost that does not depend on how many there are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch

from optdsl.runtime.backends import Backends
from optdsl.runtime.description import Rule
from optdsl.runtime.engine import Engine, GradientPolicy, Groups, States
from optdsl.runtime.options import Options
from optdsl.runtime.roster import Assignment


@dataclass
class _Seat:
    param: torch.Tensor
    place: tuple[int, int, int]  # the group, the position in it, and the index among all parameters
    engine: Engine


class OneByOne:
    """Each parameter has an engine of its own, which is shown a group with nothing else in it."""

    def __init__(self, rule: Rule, options: Options, backends: Backends, on_new_parameters: Callable[[], None]) -> None:
        self.on_new_parameters = on_new_parameters
        self.backends_used: set[str] = set()  # in the step so far
        self._rule = rule
        self._options = replace(options, process_group=None)  # there is no sum to take over it
        self._backends = backends
        self._seats: dict[int, _Seat] = {}
        self._stepped: set[int] = set()
        self._assignments: dict[tuple[Any, ...], Assignment] = {}

    def seat(self, groups: Groups) -> None:
        """Take note of the parameters as they are now."""
        seats: dict[int, _Seat] = {}
        for number, group in enumerate(groups):
            for position, param in enumerate(group["params"]):
                seat, index = self._seats.get(id(param)), len(seats)
                if seat is None or seat.place != (number, position, index):
                    engine = Engine(self._rule, self._rule.step, self._options, self._backends, index)
                    seat = _Seat(param, (number, position, index), engine)
                seats[id(param)] = seat
        self._seats = seats

    def forget(self) -> None:
        for seat in self._seats.values():
            seat.engine.forget()

    def step(self, param: torch.Tensor, groups: Groups, states: States) -> bool:
        """Returns whether `param` is one of the parameters."""
        if (seat := self._seats.get(id(param))) is None:
            return False
        number, position, _ = seat.place
        group = groups[number]
        alone = group | {"params": [param], "param_names": group.get("param_names", ())[position : position + 1]}
        schedule = seat.engine.run([alone], states, GradientPolicy())
        if id(param) in self._stepped:  # a new step has begun, with no `optimizer.step()` to end the last
            self.end_step()
        self._stepped.add(id(param))
        for bucket in schedule.buckets if schedule else ():
            self._note(replace(bucket.assignment, group=number))
        return True

    def _note(self, assignment: Assignment) -> None:
        self.backends_used.add(assignment.make_runner.backend)  # type: ignore[attr-defined]
        key = (assignment.group, assignment.work, assignment.reason)
        if key not in self._assignments:
            self._assignments[key] = replace(assignment, members=[])
        self._assignments[key].members += assignment.members

    @property
    def assignments(self) -> list[Assignment]:
        """Those of the step so far, with like ones joined."""
        for assignment in self._assignments.values():
            assignment.members.sort(key=attrgetter("index"))
        return sorted(self._assignments.values(), key=lambda assignment: assignment.members[0].index)

    def end_step(self) -> None:
        self._stepped, self._assignments, self.backends_used = set(), {}, set()
