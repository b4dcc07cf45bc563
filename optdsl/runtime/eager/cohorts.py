"""Finds the members of an eager bucket that make the same calls in a step, so that Python's share is paid once."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optdsl.interface import PARAMETER_COLUMN
from optdsl.runtime.backend.runner import Columns
from optdsl.runtime.params import strides
from optdsl.runtime.params.member import Member

Layout = tuple[torch.Size, tuple[int, ...]]  # the shape and the strides of a tensor without gaps
Cohort = dict[Layout, list[int]]  # the positions of members whose facts, hyperparameters and counts are equal

_new = attrgetter("new")


class Cohorts:
    """Sorts a bucket's members into cohorts. Their layouts must last as long as this does."""

    def __init__(self, members: list[Member], columns: Columns, scalars: list[int]) -> None:
        """The members of a cohort also agree in the tensors of one number that are in the columns `scalars`."""
        self._members, self.scalars = members, scalars
        rows = zip(columns[PARAMETER_COLUMN], zip(*columns.values(), strict=True), strict=True)
        self._layouts = [_layout(param, tensors) for param, tensors in rows]
        self.apart = [position for position, layout in enumerate(self._layouts) if layout is None]
        self._kinds = [(member.group, *member.facts.values()) for member in members]
        self._usual = self._sort(self._kinds)

    def find(self, columns: Columns) -> list[Cohort]:
        """This step's. They have all members but those `apart`."""
        varying = [list(map(_new, self._members)), *(list(map(Tensor.item, columns[c])) for c in self.scalars)]
        if all(values.count(values[0]) == len(values) for values in varying):
            return self._usual
        return self._sort(zip(self._kinds, *varying, strict=True))

    def _sort(self, keys: Iterable[Any]) -> list[Cohort]:
        cohorts: dict[Any, Cohort] = defaultdict(dict)
        for position, (key, layout) in enumerate(zip(keys, self._layouts, strict=True)):
            if layout:
                cohorts[key].setdefault(layout, []).append(position)
        return list(cohorts.values())


def _layout(param: Tensor, tensors: Iterable[Tensor]) -> Layout | None:
    is_plain = all(map(strides.has_address, tensors)) and param.ndim and param.numel() and strides.is_dense(param)
    return (param.shape, param.stride()) if is_plain else None


def select(columns: Columns, positions: list[int]) -> Columns:
    return {column: list(map(tensors.__getitem__, positions)) for column, tensors in columns.items()}
