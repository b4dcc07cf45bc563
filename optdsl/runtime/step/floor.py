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
_SAMPLE = 512  # blocks of each parameter
_RANGE = 14  # of the code, in the gradient
_FEWEST_ON_FLOOR = 16  # fewer, among the handful of rows that a batch hits, prove nothing
_STRIDE = 2654435761  # a prime, so that the sample keeps to no row or column


class FloorWatch:
    """Looks at a sample of the codes each time that the number of steps has doubled, since a look waits for a GPU."""

    def __init__(self, warning: StorageWarning) -> None:
        self._warning = warning
        self.steps, self._next_look = 0, FIRST_LOOK  # `Stepper._commit` adds one to `steps`

    def look_if_due(self, members: Iterable[Member], states: States, skip: torch.Tensor | None) -> None:
        """Call it before a step stores. A step that GradScaler skips is not sampled, as its gradients overflowed."""
        if self.steps + 1 < self._next_look or self._warning.is_given or capture.is_capturing() or skip:
            return
        self._next_look *= 2
        for member in members:
            if found := list(_hazards(member, states.get(member.param, {}))):
                self._warning.give(member.rule, found)
                return


def _hazards(member: Member, entries: dict[str, Any]) -> Iterator[str]:
    for stored in member.stored:
        is_denominator = stored.format.is_packed and stored.format.code == "nonnegative" and stored.is_swept
        if not is_denominator or stored.key not in entries:
            continue
        tensors = dtensor.local(entries[stored.key]), member.local_gradient()
        on_floor, moving = _count(member.rule, *map(member.oriented, tensors))
        if on_floor >= _FEWEST_ON_FLOOR and on_floor > TOLERANCE * moving:
            yield (
                f"The state '{stored.name}' in {stored.format} rests on its lowest code in {on_floor / moving:.0%} "
                f"of {member.label}. Those elements' gradients are far below their neighbours', so they take shorter "
                "steps: pass state_dtype=torch.int8, for all or in a group of its own."
            )


def _count(rule: Rule, codes: torch.Tensor, gradient: torch.Tensor) -> list[int]:
    """How many sampled elements are held back by the lowest code, and how many have a gradient."""
    if not (gradient.numel() and strides.has_values(gradient)):
        return [0, 0]
    cols = storage.swept_shape(rule, gradient.shape)[-1]
    indices, is_inside = _sample_blocks(gradient.numel() // cols, cols, gradient.device)
    size = gradient[torch.unravel_index(indices, gradient.shape)].abs()
    is_moving = (size != 0) & is_inside
    is_lowest = formats.packed_codes_at(codes, cols, indices) == 0
    is_lowest &= ~is_lowest.all(1, keepdim=True)  # such a block holds zeros or NaN
    # An average of few squares, as in a new or rarely hit row, is low by chance. Then the next gradient seldom is.
    is_small = size < size.amax(1, keepdim=True) / _RANGE
    return torch.stack([is_lowest & is_small & is_moving, is_moving]).sum((1, 2)).tolist()


def _sample_blocks(rows: int, cols: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The numbers of some blocks' elements, a block to a row, and a mask. A short block repeats its last element."""
    per_row = -(-cols // storage.PACKED_BLOCK)
    blocks = torch.arange(min(_SAMPLE, rows * per_row), device=device)[:, None] * _STRIDE % (rows * per_row)
    within = blocks % per_row * storage.PACKED_BLOCK + torch.arange(storage.PACKED_BLOCK, device=device)
    return blocks // per_row * cols + within.clamp(max=cols - 1), within < cols
