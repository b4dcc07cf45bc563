"""Deals a bucket's work out to programs: each kernel's launches, with the table in which a program finds its share."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from optdsl.runtime.backend.tables import Tables, spaced
from optdsl.runtime.rule.description import Domain
from optdsl.runtime.triton.kernels import Arguments, Kernel, PartCombine, ScalarKernel, SweepKernel, TileCombine
from optdsl.runtime.triton.tiles import Shapes, SpanShape

_JOB = 5  # entries for a program of `combine_parts`
Bound = Callable[[Any], None]  # launches a compiled kernel, given its tables


@dataclass
class Launch:
    """What one kernel is launched with, for one bucket."""

    function: Any
    grid: tuple[int, ...]
    owners: torch.Tensor
    arguments: Arguments
    bound: Bound | None = None  # from its first time on


class Dealer:
    """Makes the launches for tables with `count` rows. `send` copies a table to the device."""

    def __init__(self, tables: Tables, count: int, shapes: Shapes, send: Callable[["array[Any]"], torch.Tensor]):
        self._tables, self._count, self._shapes, self._send = tables, count, shapes, send
        self._lanes = send(array("i", [*range(count), *[-1] * (-count % shapes.members)]))
        self._tiles: dict[Domain, dict[SpanShape, tuple[int, torch.Tensor]]] = {}

    def launches(self, kernel: Kernel) -> list[Launch]:
        count = self._count
        match kernel:
            case ScalarKernel():
                return [Launch(kernel.function, (-(-count // self._shapes.members),), self._lanes, kernel.arguments)]
            case SweepKernel():
                by_span = ((kernel.for_span(span), *tiles) for span, tiles in self._tiles_of(kernel.domain).items())
                return [Launch(each[0], (tiles,), owners, each[1]) for each, tiles, owners in by_span if each]
            case TileCombine():
                grid = -(-count // self._shapes.tile_combine[0]), len(kernel.pairs) // 2
                pairs = self._send(array("i", kernel.pairs))
                return [Launch(kernel.function, grid, pairs, kernel.arguments | {"count": count})]
            case PartCombine():
                jobs = self._jobs(kernel)
                programs = len(jobs) // _JOB
                return [Launch(kernel.function, (programs,), self._send(jobs), kernel.arguments)] if jobs else []

    def _tiles_of(self, domain: Domain) -> dict[SpanShape, tuple[int, torch.Tensor]]:
        """For each shape of span: how many tiles have it, and the member and the index of each."""
        if domain not in self._tiles:
            pairs: dict[SpanShape, array[int]] = {}
            for position in range(self._count):
                if (tiling := self._tables.tiling(position, domain)).blocks:
                    own = array("i", (position, 0)) * tiling.blocks
                    own[1::2] = array("i", range(tiling.blocks))
                    pairs.setdefault(SpanShape.of(tiling), array("i")).extend(own)
            self._tiles[domain] = {span: (len(each) // 2, self._send(each)) for span, each in pairs.items()}
        return self._tiles[domain]

    def _jobs(self, kernel: PartCombine) -> "array[int]":
        """For each program: its first part and its first result, the results from there on, the parts, their stride."""
        jobs, share = array("q"), self._shapes.part_combine[1]
        for position in range(self._count):
            tiling = self._tables.tiling(position, kernel.domain)
            for reduction in kernel.along_axes:
                parts, results = reduction.sizes(tiling)
                if parts != 1:  # a lone part is the result
                    programs = -(-results // share)
                    own = array("q", (0, 0, 0, parts, results)) * programs
                    for place, entry in enumerate(reduction):
                        own[place::_JOB] = spaced(self._tables.scratch_offset(position, entry), share, programs)
                    own[2::_JOB] = spaced(results, -share, programs)
                    jobs += own
        return jobs
