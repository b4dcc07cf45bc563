"""Cuts large tensors and joins small ones, so that an elementwise rule runs on batches of one convenient size.

A batch's temporaries stay in a CPU's cache and need no fresh pages, and it pays for each operation's dispatch once.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from optdsl.interface import PARAMETER_COLUMN, STEP_COLUMN
from optdsl.runtime import torch_private
from optdsl.runtime.params import strides
from optdsl.runtime.params.member import Member

BATCH = 1 << 17  # elements
SMALL = BATCH // 4  # a tensor with fewer is worth copying to join others

Tensors = dict[int, torch.Tensor]  # by column


def can_flatten(tensors: Tensors) -> bool:
    return all(type(tensor) in strides.PLAIN_TYPES and tensor.is_contiguous() for tensor in tensors.values())


def pieces(tensors: Tensors) -> Iterator[tuple[int, Tensors]]:
    """Views, each with the index of its first element."""
    flat = {column: tensor.view(-1) for column, tensor in tensors.items() if tensor.ndim}
    for start in range(0, tensors[PARAMETER_COLUMN].numel(), BATCH):
        yield start, tensors | {column: tensor[start : start + BATCH] for column, tensor in flat.items()}


@dataclass
class Pack:
    """Small members that are stepped as one tensor, since their counts, facts and hyperparameters are equal."""

    member: Member  # any of them
    parts: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    elements: int = 0

    @staticmethod
    def key(member: Member, tensors: Tensors) -> tuple[Any, ...]:
        return tensors[STEP_COLUMN].item(), member.group, member.new, *member.facts.values()

    def add(self, tensors: Tensors) -> None:
        for column, tensor in tensors.items():
            is_flat = column == STEP_COLUMN or tensor.ndim == 1
            self.parts.setdefault(column, []).append(tensor if is_flat else tensor.view(-1))
        self.elements += tensors[PARAMETER_COLUMN].numel()

    def join(self) -> Tensors:
        return {column: parts[0] if column == STEP_COLUMN else torch.cat(parts) for column, parts in self.parts.items()}

    def scatter(self, joined: Tensors, columns: list[int]) -> None:
        sizes = [part.numel() for part in self.parts[PARAMETER_COLUMN]]
        for column in columns:
            torch_private.copy_all(self.parts[column], joined[column].split_with_sizes(sizes))
        counts = self.parts[STEP_COLUMN]
        torch_private.copy_all(counts, counts[:1] * len(counts))
