"""The tables through which one launch reaches every tensor of a bucket.

Their columns are declared here, and the C headers and the Triton helpers take them from here. Generated kernels reach
them only through those, so a column can be added without breaking a built package.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from optdsl.interface import RUNTIME_NUMBERS, RUNTIME_SLOTS
from optdsl.runtime.backend.runner import Work
from optdsl.runtime.params import draws, shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import DOMAINS, Domain, IsNew, Method

_SCRATCH_ALIGNMENT = 16  # elements


class Tiling(NamedTuple):
    """A domain of one member as `lead` matrices. A block is `tile_rows` whole rows of one of them.

    A vector with 8-bit state is cut into rows. A short last one is not among `rows`, and has a block to itself.
    """

    numel: int  # a flat parameter's last row ends here
    lead: int
    rows: int
    cols: int
    tile_rows: int
    first_block: int
    blocks: int


class Heading(NamedTuple):
    """The start of a member's row of `geometry`. A Tiling for each of the DOMAINS follows, then the scratch offsets."""

    identity: int  # its share of the key for stochastic rounding
    first_element: int  # of its shard, in the whole parameter
    first_number: int  # where its group's row starts in the table of numbers


SCRATCH_START = len(Heading._fields) + len(DOMAINS) * len(Tiling._fields)


def tiling_start(domain: Domain) -> int:
    return len(Heading._fields) + DOMAINS.index(domain) * len(Tiling._fields)


class Widths(NamedTuple):
    """The length of a row in each of a method's tables."""

    geometry_width: int
    number_count: int
    slot_count: int
    partials_width: int  # whole reductions of one sweep; each block has a partial result for each

    @classmethod
    def of(cls, method: Method) -> "Widths":
        return cls(
            SCRATCH_START + len(method.scratch),
            len(RUNTIME_NUMBERS) + len(method.numbers),
            len(RUNTIME_SLOTS) + len(method.slots),
            max((len(sweep.reductions) for sweep in method.sweeps), default=0) or 1,
        )


class NumberTable:
    """The float64 inputs of a launch, with a row for each parameter group that the bucket has a member of."""

    def __init__(self, method: Method, groups: list[int], device: torch.device) -> None:
        self._groups = list(dict.fromkeys(groups))
        self._width = Widths.of(method).number_count
        self._is_on_host = device.type == "cpu"
        self._filled: list[Any] = [None] * self._width
        self.values = array("d", [0.0]) * (self._width * len(self._groups))
        self.tensors: list[tuple[slice, torch.Tensor]] = []  # places that are 0 in `values`, and what belongs there

    def fill(self, columns: Sequence[Any]) -> None:
        """Each column is one value for all groups, or a list with one for each of the optimizer's groups.

        A tensor is not read, since that would wait for its device. It is left in `tensors` for the runner.
        """
        self.tensors, width = [], self._width
        for index, column in enumerate(columns):
            if column is self._filled[index]:
                continue
            cells = list(map(column.__getitem__, self._groups)) if type(column) is list else [column]
            has_tensors = not set(map(type, cells)) <= {float, bool}
            self._filled[index] = None if has_tensors else column
            if has_tensors:
                cells = cells[:1] if all(cell is cells[0] for cell in cells) else cells
                for row, cell in enumerate(cells):
                    if isinstance(cell, torch.Tensor) and (self._is_on_host or not cell.is_cpu):
                        self.tensors.append((slice(row * width + index, None, width * len(cells)), cell))
                        cells[row] = 0.0
            self.values[index::width] = array("d", cells) * (len(self._groups) // len(cells))


@dataclass(frozen=True)
class Tiler:
    """A back end's choice of blocks."""

    flat_block: int
    tile_rows: Callable[[int, bool], int]  # from the length of a row, and whether columns are reduced


@dataclass(frozen=True)
class Tables:
    """What stays the same for as long as a bucket does, but for the slots, which its kernels write."""

    widths: Widths
    geometry: "array[int]"
    slots: "array[float]"
    owners: "dict[Domain, array[int]]"  # the member that each block belongs to
    elements: dict[Domain, int]
    scratch_size: int

    def scratch_offset(self, position: int, index: int) -> int:
        return self.geometry[position * self.widths.geometry_width + SCRATCH_START + index]


def spaced(start: int, rise: int, count: int) -> "array[int]":
    return array("q", range(start, start + rise * count, rise)) if rise else array("q", [start]) * count


def build_tables(work: Work, members: list[Member], tiler: Tiler) -> Tables:
    """A member that stands for a run of chunks has a row for each."""
    widths, geometry, slots = Widths.of(work.method), array("q"), array("d")
    owners = {domain: array("i") for domain in DOMAINS}
    elements = dict.fromkeys(DOMAINS, 0)
    scratch_size = 0
    number_rows: dict[int, int] = {}  # in the order of `NumberTable`
    by_shape: dict[tuple[shapes.Shape, shapes.Shape, frozenset[str]], _Layout] = {}
    for member in members:
        key = (member.shape, member.local_shape, member.new)
        layout = by_shape.get(key) or by_shape.setdefault(key, _lay_out(work, member, tiler))
        first_number = number_rows.setdefault(member.group, len(number_rows)) * widths.number_count
        row = [*Heading(member.identity, member.first_element or 0, first_number), *layout.tilings]
        start, count = len(geometry), member.count
        # By how much each entry grows from one chunk's row to the next.
        rises = {Heading._fields.index("first_element"): math.prod(member.real_shape)}
        for place, domain, tiling in layout.swept:
            row[place], rises[place] = len(owners[domain]), tiling.blocks
            for position in range(start // widths.geometry_width, start // widths.geometry_width + count):
                owners[domain] += array("i", (position,)) * tiling.blocks
            elements[domain] += count * tiling.numel
        sizes = [-(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT for size in layout.scratch]
        row += list(accumulate(sizes, initial=scratch_size))[:-1]
        rises |= dict.fromkeys(range(SCRATCH_START, len(row)), sum(sizes))
        scratch_size += count * sum(sizes)
        geometry += array("q", row) * count
        slots += array("d", layout.slots) * count
        if work.method.identity_slot:
            _identify(work.method, member, slots)
        for place, rise in rises.items() if count > 1 else ():
            geometry[start + place :: len(row)] = spaced(row[place], rise, count)
    return Tables(widths, geometry, slots, owners, elements, scratch_size)


def _identify(method: Method, member: Member, slots: "array[float]") -> None:
    """Fill in the identity for random draws, in the member's rows. They are the last of `slots`."""
    width = len(RUNTIME_SLOTS) + len(method.slots)
    place = len(RUNTIME_SLOTS) + [*method.slots].index(method.identity_slot or "")
    origins = spaced(member.origin, math.prod(member.real_shape), member.count)
    slots[place - member.count * width :: width] = array("d", (draws.identity(member.index, at) for at in origins))


class _Layout(NamedTuple):
    """What members of one shape have in common."""

    tilings: list[int]
    swept: list[tuple[int, Domain, Tiling]]  # with the place of `first_block` in a row of the geometry
    scratch: list[int]  # sizes
    slots: list[float]


def _lay_out(work: Work, member: Member, tiler: Tiler) -> _Layout:
    method, view = work.method, storage.swept_shape(work.rule, member.local_shape)
    swept = {"elements", *(sweep.domain for sweep in method.sweeps if sweep.when(work.variant))}
    scratch = [entry.domain if entry.when(work.variant) else None for entry in method.scratch.values()]
    layout = _Layout([], [], [], [0.0] * len(RUNTIME_SLOTS))
    for domain in DOMAINS:
        tiling = Tiling(0, 0, 0, 0, 1, 0, 0)
        if domain in swept:
            tiling = _tiling(work, member, view, domain, tiler, "tiles" in scratch)
            layout.swept.append((tiling_start(domain) + Tiling._fields.index("first_block"), domain, tiling))
        layout.tilings.extend(tiling)
    for entry in scratch:  # by now `tiling` is that of the elements
        size = math.prod(shapes.domain_shape(view, entry)) if entry and entry != "tiles" else 0
        layout.scratch.append(tiling.blocks * tiling.cols if entry == "tiles" else size)
    for key, source in method.slots.items():
        layout.slots.append(
            float(source.state in member.new) if isinstance(source, IsNew) else member.facts.get(key, 0.0)
        )
    return layout


def _tiling(work: Work, member: Member, view: shapes.Shape, domain: Domain, tiler: Tiler, reduces_cols: bool) -> Tiling:
    lead, rows, cols = shapes.lead_rows_cols(view)
    if domain == "elements" and not work.in_rows:
        numel = lead * rows * cols * (1 + member.dtype.is_complex)
        blocks = -(-numel // tiler.flat_block)
        return Tiling(numel, 1, blocks, tiler.flat_block, 1, 0, blocks)
    is_long_vector = len(view) == 1 and cols >= storage.BLOCK  # a chunk may be shorter, and kernels divide by `rows`
    if domain == "elements" and is_long_vector and not work.method.needs_axes(work.variant):
        # Only its codes need rows, and as one row it would be the work of one thread.
        (rows, rest), tile_rows = divmod(cols, storage.BLOCK), tiler.tile_rows(storage.BLOCK, False)
        return Tiling(cols, 1, rows, storage.BLOCK, tile_rows, 0, -(-rows // tile_rows) + bool(rest))
    lead, rows, cols = {
        "elements": (lead, rows, cols),
        "rows": (1, lead, rows),
        "cols": (1, lead, cols),
        "lead": (1, 1, lead),
    }[domain]
    tile_rows = tiler.tile_rows(cols, reduces_cols and domain == "elements")
    return Tiling(lead * rows * cols, lead, rows, cols, tile_rows, 0, lead * -(-rows // tile_rows))
