"""Steps the cohorts of an elementwise rule by replaying one member's calls."""

from collections.abc import Callable

import torch

from optdsl.interface import STEP_COLUMN
from optdsl.runtime.backend.runner import Columns, Inputs
from optdsl.runtime.eager.batches import BATCH, SMALL, Tensors
from optdsl.runtime.eager.cohorts import Cohort, Cohorts, select
from optdsl.runtime.eager.recording import NotRepeatableError, Recording, Replay
from optdsl.runtime.params import strides
from optdsl.runtime.params.member import Member

_PIECE = 4 * BATCH  # elements; with few temporaries it can be larger than a batch, and the threads meet less often
_FEWEST_BATCHES = 4  # a recording costs about as much as three plain updates


class Replayed:
    """The part of an elementwise bucket's step that replays take. It gives the same bits as the plain update."""

    def __init__(self, members: list[Member], columns: Columns, written: list[int]) -> None:
        """`written` are the columns that the method writes."""
        self._members, self._written = members, written
        scalars = [STEP_COLUMN, *(stored.column for stored in members[0].stored if not stored.domain)]
        self._cohorts = Cohorts(members, columns, scalars)
        self._swept = [column for column in columns if column not in scalars]
        self._addresses = {t.data_ptr() for c in written for t in columns[c] if strides.has_address(t)} - {0}
        self._is_repeatable = True

    def run(self, inputs: Inputs, update: Callable[[Member, Tensors], None]) -> list[int]:
        """`update` steps one member's tensors. Returns the positions of the members that are left to it."""
        # A replay writes before it has read everything, so it cannot take a gradient that is a weight or state.
        if not self._is_repeatable or not self._addresses.isdisjoint(inputs.gradient_pointers):
            return list(range(len(self._members)))
        left = self._cohorts.apart.copy()
        for cohort in self._cohorts.find(inputs.columns):
            batches = sum(-(-shape.numel() // BATCH) * len(positions) for (shape, _), positions in cohort.items())
            if not (self._is_repeatable and batches >= _FEWEST_BATCHES and self._run_cohort(cohort, inputs, update)):
                left += (position for positions in cohort.values() for position in positions)
        return sorted(left)

    def _run_cohort(self, cohort: Cohort, inputs: Inputs, update: Callable[[Member, Tensors], None]) -> bool:
        recording, columns, first = Recording(), inputs.columns, next(iter(cohort.values()))[0]
        scalars = {column: columns[column][first].clone() for column in self._cohorts.scalars}
        try:
            update(self._members[first], scalars | {c: recording.stand_in(columns[c][first]) for c in self._swept})
        except NotRepeatableError:
            self._is_repeatable = False
            return False
        replay = Replay(recording)
        for layout, positions in cohort.items():
            own, count = select(columns, positions), layout[0].numel()
            swept = {column: own[column] for column in self._swept}
            if count > _PIECE:
                _replay_in_pieces(replay, swept)
            elif count < SMALL and len(positions) > 2 and len(replay) > 2 * len(swept):
                _replay_on_stacks(replay, swept, self._written)
            else:
                replay.run(layout, swept.values())
            for column in scalars.keys() & self._written:
                torch._foreach_copy_(own[column], [scalars[column]] * len(positions))
        return True


def _replay_in_pieces(replay: Replay, columns: Columns) -> None:
    """So that the temporaries stay in the CPU's caches."""
    for tensors in zip(*columns.values(), strict=True):
        param = tensors[0]
        if not all(strides.same_order(tensor, param) for tensor in tensors):
            replay.run((param.shape, param.stride()), zip(tensors))
            continue
        cut = [torch.split(tensor.as_strided((tensor.numel(),), (1,)), _PIECE) for tensor in tensors]
        replay.run((cut[0][0].shape, (1,)), (pieces[:-1] for pieces in cut))
        replay.run((cut[0][-1].shape, (1,)), (pieces[-1:] for pieces in cut))


def _replay_on_stacks(replay: Replay, columns: Columns, written: list[int]) -> None:
    """Copying small tensors there and back costs less than many calls for each."""
    params = next(iter(columns.values()))
    (length, *rest), height = params[0].shape, min(len(params), BATCH // params[0].numel())
    stacks = {column: tensors[0].new_zeros(height * length, *rest) for column, tensors in columns.items()}
    results = {column: stacks[column].tensor_split(height) for column in stacks.keys() & written}
    first = next(iter(stacks.values()))
    for start in range(0, len(params), height):
        parts = {column: tensors[start : start + height] for column, tensors in columns.items()}
        for column, part in parts.items():
            torch.cat(part, out=stacks[column][: len(part) * length])
        replay.run((first.shape, first.stride()), zip(stacks.values()))
        for column, rows in results.items():
            torch._foreach_copy_(parts[column], rows[: len(parts[column])])
