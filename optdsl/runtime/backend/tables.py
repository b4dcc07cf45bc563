"""The tables through which one launch reaches every tensor of a bucket.

Their columns are declared here, and the C headers and the Triton helpers take them from here. Generated kernels reach
them only through those, so a column can be added without a change to the compiler.
"""

import math
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress, groupby, repeat
from operator import is_not
from typing import Any, NamedTuple, Protocol

import torch

from optdsl.interface import RUNTIME_NUMBERS, RUNTIME_SLOTS
from optdsl.runtime.backend.runner import Work
from optdsl.runtime.params import draws, runs, shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import DOMAINS, Domain, IsNew, Method

BY_TILE = " by tile"  # ends the key of the scratch for the parts of a reduction over rows
_SCRATCH_ALIGNMENT = 16  # elements

Matrices = tuple[int, int, int]  # how many, their rows and their columns


class Tile(NamedTuple):
    """The shape of a block. One with several matrices has all their rows."""

    lead: int
    rows: int
    cols: int
    span_cols: int = 0  # the width of the span that walks it; 0 if the tiling is flat


class Tiling(NamedTuple):
    """A domain of one member as `lead` matrices, cut into blocks. These are counted along a row first.

    A single row with 8-bit state is cut into rows. A short last one is not among `rows`, and has a block to itself.
    """

    numel: int  # a flat parameter's last row ends here
    lead: int
    rows: int
    cols: int
    tile_lead: int
    tile_rows: int
    tile_cols: int
    span_cols: int
    first_block: int
    blocks: int

    @classmethod
    def of(cls, matrices: Matrices, tile: Tile) -> "Tiling":
        uncounted = cls(math.prod(matrices), *matrices, *tile, 0, 0)
        return uncounted._replace(blocks=-(-matrices[0] // tile.lead) * uncounted.down * uncounted.across)

    @property
    def down(self) -> int:
        """The blocks that share a column."""
        return -(-self.rows // self.tile_rows)

    @property
    def across(self) -> int:
        """The blocks that share a row."""
        return max(-(-self.cols // self.tile_cols), 1)


_NOT_SWEPT = Tiling.of((0, 0, 0), Tile(1, 1, 1))


class Heading(NamedTuple):
    """The start of a member's row of `geometry`. A Tiling for each of the DOMAINS follows, then the scratch offsets."""

    identity: int  # its share of the key for stochastic rounding
    first_element: int  # of its shard, in the whole parameter
    first_number: int  # where its group's row starts in the table of numbers
    transposed_rows: int  # see `strides.transposition`; 1 if the parameter does not lie so
    transposed_cols: int
    gap: int  # these three are `strides.Gaps`
    index_gap: int
    pace: int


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
        self._keys, self._width = list(method.numbers), Widths.of(method).number_count
        self._is_on_host = device.type == "cpu"
        self._filled: list[Any] = [None] * self._width  # the object from which each column was last filled
        self.values = array("d", [0.0]) * (self._width * len(self._groups))
        self.tensors: list[tuple[slice, torch.Tensor]] = []  # places that are 0 in `values`, and what belongs there

    def fill(self, by_key: Mapping[str, Any], gradient_factor: Any, skip: Any) -> None:
        """Write the columns that have changed. A column is one value for all groups, or a list with one for each.

        A tensor is not read, since that would wait for its device. It is left in `tensors` for the runner.
        """
        own = {"gradient_factor": gradient_factor, "skip": skip}
        columns = [*map(own.get, RUNTIME_NUMBERS), *map(by_key.get, self._keys, repeat(math.nan))]
        self.tensors, width = [], self._width
        for index in compress(range(width), map(is_not, columns, self._filled)):
            column = columns[index]
            cells: list[Any] = list(map(column.__getitem__, self._groups)) if type(column) is list else [column]
            has_tensors = not set(map(type, cells)) <= {float, bool}
            self._filled[index] = None if has_tensors else column
            if has_tensors:
                cells = cells[:1] if all(cell is cells[0] for cell in cells) else cells
                for row, cell in enumerate(cells):
                    if isinstance(cell, torch.Tensor) and (self._is_on_host or not cell.is_cpu):
                        self.tensors.append((slice(row * width + index, None, width * len(cells)), cell))
                        cells[row] = 0.0
            self.values[index::width] = array("d", cells) * (len(self._groups) // len(cells))


class Tiler(Protocol):
    """A back end's choice of blocks."""

    flattens: bool  # it has kernels that take matrices of one element as a flat list, without scratch

    def flat_block(self, numel: int) -> int: ...

    def tile(self, domain: Domain, matrices: Matrices, reduces_cols: bool) -> Tile: ...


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

    def tiling(self, position: int, domain: Domain) -> Tiling:
        start = position * self.widths.geometry_width + tiling_start(domain)
        return Tiling(*self.geometry[start : start + len(Tiling._fields)])


def spaced(start: int, rise: int, count: int) -> "array[int]":
    return array("q", range(start, start + rise * count, rise)) if rise else array("q", [start]) * count


def build_tables(work: Work, members: list[Member], tiler: Tiler) -> Tables:
    """Build a bucket's tables. A member that stands for a run of chunks has a row for each chunk."""
    widths, geometry, slots = Widths.of(work.method), array("q"), array("d")
    owners = {domain: array("i") for domain in DOMAINS}
    elements = dict.fromkeys(DOMAINS, 0)
    number_rows: dict[int, int] = {}  # in the order of `NumberTable`
    by_shape: dict[tuple[Any, ...], _ShapeEntries] = {}
    entries = []
    for member in members:
        key = (member.shape, member.local_shape, work.tiled_shape(member), member.new, _shares_matrices(member))
        entries.append(by_shape.get(key) or by_shape.setdefault(key, _shape_entries(work, member, tiler)))
    for member, alike, offsets in zip(members, entries, _scratch_offsets(members, entries), strict=True):
        first_number = number_rows.setdefault(member.group, len(number_rows)) * widths.number_count
        heading = Heading(member.identity, 0, first_number, *member.transposition or (1, 1), *member.gaps)
        row = [*heading, *alike.tilings]
        start, count = len(geometry), member.count
        # By how much each entry grows from one chunk's row to the next.
        rises = {}
        for place, domain, tiling in alike.swept:
            row[place], rises[place] = len(owners[domain]), tiling.blocks
            for position in range(start // widths.geometry_width, start // widths.geometry_width + count):
                owners[domain] += array("i", (position,)) * tiling.blocks
            elements[domain] += count * tiling.numel
        row += offsets
        rises |= {place: size for place, (_, size) in enumerate(alike.scratch, SCRATCH_START)}
        geometry += array("q", row) * count
        geometry[start + Heading._fields.index("first_element") :: len(row)] = array("q", runs.first_elements(member))
        slots += array("d", alike.slots) * count
        if work.method.identity_slot:
            _identify(work.method, member, slots)
        for place, rise in rises.items() if count > 1 else ():
            geometry[start + place :: len(row)] = spaced(row[place], rise, count)
    scratch_size = sum(member.count * alike.scratch_size for member, alike in zip(members, entries, strict=True))
    return Tables(widths, geometry, slots, owners, elements, scratch_size)


def _scratch_offsets(members: list[Member], entries: list["_ShapeEntries"]) -> Iterator[list[int]]:
    """Those of each member's first row. Neighbours of one shape have each entry side by side, so that it is a stack."""
    start = 0
    for (scratch, size), pairs in groupby(zip(members, entries, strict=True), lambda pair: pair[1][2:4]):
        counts, before = [member.count for member, _ in pairs], 0
        rows = sum(counts)
        for count in counts:
            yield [start + rows * offset + before * own for offset, own in scratch]
            before += count
        start += rows * size


def _identify(method: Method, member: Member, slots: "array[float]") -> None:
    """Fill in the identity for random draws, in the member's rows. They are the last of `slots`."""
    width = len(RUNTIME_SLOTS) + len(method.slots)
    place = len(RUNTIME_SLOTS) + [*method.slots].index(method.identity_slot or "")
    slots[place - member.count * width :: width] = array(
        "d", (draws.identity(member.noise_index, at) for at in runs.origins(member))
    )


class _ShapeEntries(NamedTuple):
    """The entries of the tables that all members of one shape have in common."""

    tilings: list[int]
    swept: list[tuple[int, Domain, Tiling]]  # with the place of `first_block` in a row of the geometry
    scratch: list[tuple[int, int]]  # each entry's offset and size, if the member were alone
    scratch_size: int
    slots: list[float]


def _shares_matrices(member: Member) -> bool:
    """Whether ranks exchange its sums of rows or columns, which they find in scratch."""
    return bool(member.sharding and member.sharding.mesh_dims(range(len(member.shape))[-2:]))


def _shape_entries(work: Work, member: Member, tiler: Tiler) -> _ShapeEntries:
    tilings = tilings_of(work, work.tiled_shape(member), tiler, member.dtype.is_complex, _shares_matrices(member))
    # A domain that is not swept needs a `first_block` too: C finds a launch's blocks from its first and last member.
    swept = [(tiling_start(d) + Tiling._fields.index("first_block"), d, tilings.get(d, _NOT_SWEPT)) for d in DOMAINS]
    fields = [field for _, _, tiling in swept for field in tiling]
    slots = [
        float(source.state in member.new) if isinstance(source, IsNew) else member.facts.get(key, 0.0)
        for key, source in work.method.slots.items()
    ]
    if tiler.flattens and tilings["elements"].span_cols == 0:
        scratch = [(0, 0)] * len(work.method.scratch), 0
    else:
        scratch = _lay_out_scratch(work, member.local_shape, tilings)
    return _ShapeEntries(fields, swept, *scratch, [0.0] * len(RUNTIME_SLOTS) + slots)


def _lay_out_scratch(
    work: Work, shape: shapes.Shape, tilings: dict[Domain, Tiling]
) -> tuple[list[tuple[int, int]], int]:
    """Blocks that share a row leave their parts of its sum one vector after another, starting at the result itself.

    The parts of columns' sums have an entry of their own, which is the result if there is only one part.
    """
    method, view, elements = work.method, storage.swept_shape(work.rule, shape), tilings["elements"]
    parts = {
        reduction.key: tilings[sweep.domain].across
        for sweep in method.sweeps
        for reduction in sweep.reductions
        if reduction.when(work.variant) and reduction.key + BY_TILE not in method.scratch
    }
    used = {key: entry for key, entry in method.scratch.items() if entry.when(work.variant)}
    shared = {key: entry.reuses for key, entry in used.items() if entry.reuses in used}
    shared |= {key: key.removesuffix(BY_TILE) for key in used if key.endswith(BY_TILE) and elements.down == 1}
    places, end = dict.fromkeys(method.scratch, (0, 0)), 0
    for key, entry in used.items():
        if entry.domain == "tiles":
            size = elements.down * elements.lead * elements.cols
        else:
            size = math.prod(shapes.domain_shape(view, entry.domain)) * parts.get(key, 1)
        in_one = 2 if entry.width and work.widths.unit.itemsize == 2 else 1  # an element of scratch holds so many
        places[key] = end, -(-size // (in_one * _SCRATCH_ALIGNMENT)) * _SCRATCH_ALIGNMENT * (key not in shared)
        end += places[key][1]
    return [places[shared.get(key) or key] for key in places], end


def sums_columns(work: Work) -> bool:
    return any(entry.domain == "tiles" and entry.when(work.variant) for entry in work.method.scratch.values())


def is_flattened(tiler: Tiler, shape: shapes.Shape) -> bool:
    """Whether the shape is a stack of matrices of one element, which this tiler makes a flat list of."""
    return tiler.flattens and shape[-2:] == (1, 1) and math.prod(shape) > 1


def tilings_of(
    work: Work, shape: shapes.Shape, tiler: Tiler, is_complex: bool = False, shares_matrices: bool = False
) -> dict[Domain, Tiling]:
    """The tiling of each domain that is swept, for a parameter or a shard of this shape."""
    method = work.method
    lead, rows, cols = shapes.lead_rows_cols(storage.swept_shape(work.rule, shape))
    if not work.in_rows or (is_flattened(tiler, shape) and not shares_matrices):
        numel = lead * rows * cols * (1 + is_complex)
        block = tiler.flat_block(numel)
        return {"elements": Tiling.of((1, -(-numel // block), block), Tile(1, 1, block))._replace(numel=numel)}
    is_long_row = lead * rows == 1 and cols >= storage.BLOCK  # a chunk may be shorter, and kernels divide by `rows`
    if is_long_row and not method.needs_axes(work.variant):
        # Only its codes need rows, and as one row it would be the work of few threads.
        cut = 1, cols // storage.BLOCK, storage.BLOCK
        tiling = Tiling.of(cut, tiler.tile("elements", cut, False))
        return {"elements": tiling._replace(numel=cols, blocks=tiling.blocks + bool(cols % storage.BLOCK))}
    swept = {"elements", *(sweep.domain for sweep in method.sweeps if sweep.when(work.variant))}
    by_domain: dict[Domain, Matrices] = {
        "lead": (1, 1, lead),
        "rows": (1, lead, rows),
        "cols": (1, lead, cols),
        "elements": (lead, rows, cols),
    }
    return {
        domain: Tiling.of(matrices, tiler.tile(domain, matrices, domain == "elements" and sums_columns(work)))
        for domain, matrices in by_domain.items()
        if domain in swept
    }
