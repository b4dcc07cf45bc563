"""Chunks: parts of one parameter along one axis, each of which the rule sees as a parameter of its own."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch

from optdsl.runtime.params.dtensor import Sharding
from optdsl.runtime.params.shapes import Shape


class Run(NamedTuple):
    """Neighbouring chunks of one size. The runtime has an object for each run, and none for a chunk."""

    start: int  # along the axis
    count: int  # type: ignore[assignment]  # it hides a method of tuples that nothing needs
    size: int


@dataclass(frozen=True)
class Chunking:
    """How a tensor of one shape is cut into chunks."""

    shape: Shape
    dim: int
    runs: tuple[Run, ...]
    drops_axis: bool  # as `unbind` does

    @classmethod
    def of(cls, shape: Shape, chunks: Any, dim: int) -> "Chunking | None":
        """The chunking, or None if the tensor stays whole. A ValueError has words that follow the parameter's name."""
        if chunks is None or (isinstance(chunks, numbers.Integral) and int(chunks) == 1):
            return None
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"has no axis chunk_dim={dim} to cut into chunks={chunks!r}")
        length, runs = shape[dim], list[Run]()
        if isinstance(chunks, str):
            runs = [Run(0, length, 1)]
        elif isinstance(chunks, Sequence):
            for size, alike in groupby(map(int, chunks)):
                runs.append(Run(runs[-1].start + runs[-1].count * runs[-1].size if runs else 0, len(list(alike)), size))
        else:
            runs = [Run(0, int(chunks), length // int(chunks))]
        if sum(run.count * run.size for run in runs) != length:
            verb = "add up to" if isinstance(chunks, Sequence) else "divide"
            raise ValueError(f"has {length} indices along chunk_dim={dim}, which chunks={chunks!r} does not {verb}")
        return cls(shape, dim % len(shape), tuple(runs), isinstance(chunks, str))

    def transposed(self) -> "Chunking":
        """The same cuts, in a tensor whose last two axes have changed places."""
        axes = [*range(len(self.shape))]
        axes[-2:] = axes[-2:][::-1]
        return replace(self, shape=tuple(self.shape[axis] for axis in axes), dim=axes[self.dim])

    @property
    def count(self) -> int:
        return sum(run.count for run in self.runs)

    def chunk_shape(self, run: Run) -> Shape:
        return (*self.shape[: self.dim], *[run.size] * (not self.drops_axis), *self.shape[self.dim + 1 :])

    def state_shape(self, own: list[Shape]) -> Shape:
        """The shape of state that is not elementwise, given its shapes `own` for one chunk of each run.

        It gains a leading axis. If the chunks' sizes differ, it is flat and holds one after another.
        """
        if len(self.runs) == 1:
            return self.count, *own[0]
        return (sum(run.count * math.prod(shape) for run, shape in zip(self.runs, own, strict=True)),)

    def split_state(self, tensor: torch.Tensor, own: list[Shape]) -> list[torch.Tensor]:
        """For each run, a view of such state with a first axis over its chunks."""
        stacks = [(run.count, *shape) for run, shape in zip(self.runs, own, strict=True)]
        parts = tensor.reshape(-1).split_with_sizes(list(map(math.prod, stacks)))
        return [part.view(shape) for part, shape in zip(parts, stacks, strict=True)]

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """For each run, a view of its chunks along a new first axis. `tensor` may have further axes at its end."""
        parts = (tensor.narrow(self.dim, run.start, run.count * run.size) for run in self.runs)
        if self.drops_axis:
            return [part.movedim(self.dim, 0) for part in parts]
        return [
            torch.unflatten(part, self.dim, run[1:]).movedim(self.dim, 0)
            for part, run in zip(parts, self.runs, strict=True)
        ]

    def join(self, stacks: list[torch.Tensor]) -> torch.Tensor:
        """The inverse of `split`."""
        parts = [stack.movedim(0, self.dim) for stack in stacks]
        parts = parts if self.drops_axis else [part.flatten(self.dim, self.dim + 1) for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def of_shard(self, sharding: Sharding, local_shape: Shape) -> "Chunking | None":
        """The chunks of this rank's shard, if every rank holds whole ones."""
        if sharding.shard_count == 1:
            return self
        if (cut := sharding.only_cut) is None or sharding.placements[cut].dim != self.dim or len(self.runs) > 1:
            return None
        (run,) = self.runs
        if run.size != 1 and (not run.size or run.count % sharding.shard_count):
            return None
        return replace(self, shape=local_shape, runs=(Run(0, local_shape[self.dim] // run.size, run.size),))
