"""Cuts large tensors and joins small ones, so that an elementwise rule runs on batches of one convenient size.

A batch's temporaries stay in a CPU's cache and need no fresh pages, and it pays for each operation's dispatch once.
"""

from collections.abc import Iterator
from typing import Any

import torch

from optdsl.interface import PARAMETER_COLUMN, STEP_COLUMN
from optdsl.runtime import torch_private
from optdsl.runtime.backend.runner import Columns
from optdsl.runtime.params import strides
from optdsl.runtime.params.member import Member

BATCH = 1 << 17  # elements
SMALL = BATCH // 4  # a tensor with fewer is worth copying to join others

Tensors = dict[int, torch.Tensor]  # by column


def can_cut(tensors: Tensors) -> bool:
    return all(type(tensor) in strides.PLAIN_TYPES and tensor.is_contiguous() for tensor in tensors.values())


def pieces(tensors: Tensors) -> Iterator[tuple[int, Tensors]]:
    """Views, each with the index of its first element."""
    flat = {column: tensor.view(-1) for column, tensor in tensors.items() if tensor.ndim}
    for start in range(0, tensors[PARAMETER_COLUMN].numel(), BATCH):
        yield start, tensors | {column: tensor[start : start + BATCH] for column, tensor in flat.items()}


def joinable(members: list[Member], columns: Columns) -> list[list[int]]:
    """All members' positions, in lists that may be stepped as one tensor whenever their counts are equal."""
    lists: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}  # the last list of each kind, and its elements
    for position, (member, param) in enumerate(zip(members, columns[PARAMETER_COLUMN], strict=True)):
        is_small = param.numel() < SMALL and all(type(c[position]) in strides.PLAIN_TYPES for c in columns.values())
        kind = (param.ndim, param.shape[1:], member.group, *member.facts.values()) if is_small else position
        positions, elements = filling.pop(kind, ([], 0))
        if not positions:
            lists.append(positions)
        positions.append(position)
        if elements + param.numel() < BATCH:
            filling[kind] = positions, elements + param.numel()
    return lists


class Pack:
    """The tensors of some members, joined along their first axis. The first member's count stands for all."""

    def __init__(self, columns: Columns, positions: list[int]) -> None:
        self._parts = {column: list(map(items.__getitem__, positions)) for column, items in columns.items()}
        self._counts = self._parts.pop(STEP_COLUMN)
        if not self._parts[PARAMETER_COLUMN][0].ndim:
            self._parts = {column: [part.view(1) for part in parts] for column, parts in self._parts.items()}
        self.tensors = {column: torch.cat(parts) for column, parts in self._parts.items()}
        self.tensors[STEP_COLUMN] = self._counts[0]

    def scatter(self, columns: list[int]) -> None:
        sizes = [part.shape[0] for part in self._parts[PARAMETER_COLUMN]]
        for column in columns:
            torch.split_with_sizes_copy(self.tensors[column], sizes, out=self._parts[column])
        torch_private.copy_all(self._counts, self._counts[:1] * len(self._counts))
