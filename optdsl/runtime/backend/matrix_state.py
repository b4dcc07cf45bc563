"""A kernel's matrix state. Only torch code reads and writes it, so the runner loads and stores it around that."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from optdsl.interface import STEP_COLUMN
from optdsl.runtime import torch_private
from optdsl.runtime.backend.runner import Columns
from optdsl.runtime.params import draws, formats, host_memory, storage
from optdsl.runtime.params.member import Member


class Stack:
    """Tensors that follow one another along their first axis, and are joined only where a slice needs that."""

    def __init__(self, pieces: list[Tensor]) -> None:
        self._pieces = pieces
        self._starts = list(accumulate(map(len, pieces), initial=0))

    def __getitem__(self, places: slice) -> Tensor:
        parts = [self._pieces[index][inside] for index, inside, _ in overlaps(self._starts, places)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def overlaps(starts: list[int], places: slice) -> Iterator[tuple[int, slice, slice]]:
    """For each piece that `places` meets: its index, and the common part as a slice of it and of `places`."""
    for index in range(bisect_right(starts, places.start) - 1, bisect_right(starts, places.stop - 1)):
        low, high = max(starts[index], places.start), min(starts[index + 1], places.stop)
        yield index, slice(low - starts[index], high - starts[index]), slice(low - places.start, high - places.start)


class MatrixState:
    """A bucket's matrix state during one step. New values are held until the last stage, which alone may store."""

    def __init__(self, members: list[Member], columns: Columns) -> None:
        self._members = members
        self._stored = {stored.name: stored for stored in members[0].stored if not stored.is_swept}
        self.columns = {column: columns[column] for stored in self._stored.values() for column in stored.columns}
        self._counts = columns[STEP_COLUMN] if self._stored else []
        self._new: dict[tuple[int, str], list[Tensor]] = {}

    def _tensors(self, position: int, name: str) -> tuple[Tensor, Tensor | None]:
        data, *extra = (self.columns[column][position] for column in self._stored[name].columns)
        return data, extra[0] if extra else None

    def load(self, position: int, name: str) -> list[Tensor]:
        """A stack for each run of the member's chunks. Without chunks, one stack of one."""
        member, stored = self._members[position], self._stored[name]
        value = formats.load(stored.format, *self._tensors(position, name), storage.arithmetic_dtype(member.dtype))
        value, chunking = host_memory.staged(value), member.local_chunking
        return chunking.split_state(value, member.own_shapes(stored)) if chunking else [value[None]]

    def hold(self, position: int, name: str, value: Tensor) -> None:
        """Take a member's new value, or the next of its chunks'."""
        # It may be a view of other state, as in `previous = basis`, which could be overwritten first.
        memory = value.untyped_storage()
        is_view = any(tensors[position].untyped_storage() is memory for tensors in self.columns.values())
        self._new.setdefault((position, name), []).append(value.clone() if is_view else value)

    def store(self) -> None:
        """Call it after the last stage, which has counted the step."""
        places, values = [], []
        for (position, name), parts in self._new.items():
            member, stored, (data, extra) = self._members[position], self._stored[name], self._tensors(position, name)
            value = parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])
            if value.dtype is data.dtype and data.itemsize >= 4:  # nothing is rounded, so one launch serves all
                places.append(data)
                values.append(value.reshape(data.shape))
            else:
                noise = draws.rounding_noise(member, stored, data, self._counts[position])
                formats.store(stored.format, value.reshape(data.shape), data, extra, noise)
        if places:
            torch_private.copy_all(places, values)
        self._new = {}
