"""A kernel's matrix state. Torch code has copies of it in scratch, where equal matrices lie side by side.

So the state itself may be anywhere and in any format, and it changes only in the last stage.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor

from optdsl.interface import STEP_COLUMN
from optdsl.runtime import torch_private
from optdsl.runtime.backend.runner import Columns, Work
from optdsl.runtime.params import draws, formats, state
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule.description import active

_ALIGNMENT = 128  # elements
Copy = tuple[str, bool]  # a state's name, and whether it is the new value


class MatrixState:
    """The old values that a bucket's variant loads, and the new ones that it stores. `size` counts their elements."""

    def __init__(self, work: Work, members: list[Member], runs: list[Member]) -> None:
        self._members = members
        self._stored = {stored.name: stored for stored in members[0].stored if not stored.is_swept}
        self.columns = {column for stored in self._stored.values() for column in stored.columns}
        self._shapes = {name: [run.own_shapes(stored)[0] for run in runs] for name, stored in self._stored.items()}
        self._starts: dict[Copy, list[int]] = {}  # of each run, and then the end
        self.size = 0
        for code, is_new in ((code, is_new) for code in work.method.torch_codes for is_new in (False, True)):
            for name in active(code.stores if is_new else code.loads, work.variant):
                if name in self._stored and (name, is_new) not in self._starts:
                    pairs = zip(runs, self._shapes[name], strict=True)
                    sizes = (run.count * run.holds_matrices * math.prod(shape) for run, shape in pairs)
                    self._starts[name, is_new] = starts = list(accumulate(sizes, initial=self.size))
                    self.size = -(-starts[-1] // _ALIGNMENT) * _ALIGNMENT

    def lay_out(self, room: Tensor) -> None:
        self._room, self._copies = room, dict[Copy, list[Tensor]]()
        for (name, is_new), starts in self._starts.items():
            stored = self._stored[name]
            shapes = [state.local_types(member, stored)[str(stored.key)][0] for member in self._members]
            parts = room[starts[0] : starts[-1]].split_with_sizes(list(map(math.prod, shapes)))
            self._copies[name, is_new] = list(map(Tensor.view, parts, shapes))

    def stack(self, name: str, is_new: bool, run: int, skipped: int, count: int) -> Tensor:
        """A view of `count` matrices, from the start of a run on but for the `skipped` first."""
        shape = self._shapes[name][run]
        start = self._starts[name, is_new][run] + skipped * math.prod(shape)
        return self._room[start : start + count * math.prod(shape)].view(count, *shape)

    def _each(self, is_new: bool) -> list[tuple[Stored, list[Tensor]]]:
        return [(self._stored[name], copies) for (name, new), copies in self._copies.items() if new == is_new]

    def load(self, columns: Columns) -> None:
        for stored, copies in self._each(is_new=False):
            if not stored.extra_key:
                torch_private.copy_all(copies, columns[stored.column])
                continue
            for copy, codes, scales in zip(copies, *map(columns.__getitem__, stored.columns), strict=True):
                copy.copy_(formats.load(stored.format, codes, scales, copy.dtype)) if copy.numel() else None

    def store(self, columns: Columns) -> None:
        """Call it after the last stage, which has counted the step."""
        for stored, copies in self._each(is_new=True):
            if stored.format.dtype in (torch.float32, torch.float64):  # no random bits, so one launch serves all
                torch_private.copy_all(columns[stored.column], copies)
                continue
            for position, (member, copy) in enumerate(zip(self._members, copies, strict=True)):
                data, *scales = (columns[column][position] for column in stored.columns)
                if copy.numel():
                    noise = draws.rounding_noise(member, stored, data, columns[STEP_COLUMN][position])
                    formats.store(stored.format, copy, data, scales[0] if scales else None, noise)
