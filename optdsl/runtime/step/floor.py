"""Notices when a 4-bit denominator cannot go as low as its gradients ask, which only the gradients can tell."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from optdsl.runtime.backend import capture
from optdsl.runtime.params import dtensor, formats, storage, strides
from optdsl.runtime.params.hazards import TOLERANCE, StorageWarning
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Rule, States

FIRST_LOOK = 128  # steps; an average of fewer squares is uneven by chance
_SAMPLE = 4096  # elements of each parameter
_FEWEST_ON_FLOOR = 16  # fewer, among the handful of rows that a batch hits, prove nothing
_STRIDE = 2654435761  # a prime, so that the sample keeps to no row or column


class FloorWatch:
    """Looks at a sample of the codes each time that the number of steps has doubled, since a look waits for a GPU."""

    def __init__(self, warning: StorageWarning) -> None:
        self._warning = warning
        self._steps, self._next_look = 0, FIRST_LOOK

    def count_step(self, members: Iterable[Member], states: States) -> None:
        """Call it before a step stores, with the members that take part and their gradients aligned."""
        self._steps += 1
        if self._steps < self._next_look or self._warning.is_given or capture.is_capturing():
            return
        self._next_look = 2 * self._steps
        for member in members:
            if found := list(_hazards(member, states.get(member.param, {}))):
                self._warning.give(member.rule, found)
                return


def _hazards(member: Member, entries: dict[str, Any]) -> Iterator[str]:
    for stored in member.stored:
        is_denominator = stored.format.is_packed and stored.format.code == "nonnegative" and stored.is_swept
        if not is_denominator or stored.key not in entries:
            continue
        on_floor, moving = _count(member.rule, dtensor.local(entries[stored.key]), member.local_gradient())
        if on_floor >= _FEWEST_ON_FLOOR and on_floor > TOLERANCE * moving:
            yield (
                f"The state '{stored.name}' in {stored.format} rests on its lowest code in {on_floor / moving:.0%} "
                f"of {member}. Those elements' gradients are far below their neighbours', so they take shorter "
                "steps: pass state_dtype=torch.int8, for all or in a group of its own."
            )


def _count(rule: Rule, codes: torch.Tensor, gradient: torch.Tensor) -> list[int]:
    """How many sampled elements have both a gradient and the lowest code, and how many have a gradient."""
    if not (gradient.numel() and strides.has_values(gradient)):
        return [0, 0]
    indices = torch.arange(_SAMPLE, device=gradient.device) * _STRIDE % gradient.numel()
    is_moving = gradient[torch.unravel_index(indices, gradient.shape)] != 0
    is_lowest = formats.packed_codes_at(codes, storage.swept_shape(rule, gradient.shape)[-1], indices) == 0
    return torch.stack([is_lowest & is_moving, is_moving]).sum(1).tolist()
