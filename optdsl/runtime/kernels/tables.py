"""The tables through which one launch reaches every tensor of a bucket. Their layout is part of interface 1."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from optdsl.interface import RUNTIME_SLOTS
from optdsl.runtime import shapes, storage
from optdsl.runtime.description import DOMAINS, Domain, IsNew
from optdsl.runtime.members import Member
from optdsl.runtime.runner import Work

_SCRATCH_ALIGNMENT = 16  # elements


class Tiling(NamedTuple):
    """A domain of one member as `lead` matrices. A block is `tile_rows` whole rows of one of them."""

    numel: int  # a flat parameter's last row ends here
    lead: int
    rows: int
    cols: int
    tile_rows: int
    first_block: int
    blocks: int


# A row of `geometry`: the member's identity, its first element's index in the whole parameter,
# a Tiling for each of the DOMAINS, then the offset of each scratch entry.
TILINGS_START = 2
SCRATCH_START = TILINGS_START + len(DOMAINS) * len(Tiling._fields)


@dataclass(frozen=True)
class Tiler:
    """A back end's choice of blocks."""

    flat_block: int
    tile_rows: Callable[[int, bool], int]  # from the length of a row, and whether columns are reduced


@dataclass(frozen=True)
class Tables:
    geometry: "array[int]"
    geometry_width: int
    slots: "array[float]"
    slot_count: int
    owners: "dict[Domain, array[int]]"  # the member that each block belongs to
    elements: dict[Domain, int]
    partials_width: int  # whole reductions of one sweep; each block has a float64 for each
    scratch_size: int

    def scratch_offset(self, position: int, index: int) -> int:
        return self.geometry[position * self.geometry_width + SCRATCH_START + index]


def build_tables(work: Work, members: list[Member], tiler: Tiler) -> Tables:
    method = work.method
    geometry, slots = array("q"), array("d")
    owners = {domain: array("i") for domain in DOMAINS}
    elements = dict.fromkeys(DOMAINS, 0)
    scratch_size = 0
    by_shape: dict[tuple[shapes.Shape, shapes.Shape, frozenset[str]], _Layout] = {}
    for position, member in enumerate(members):
        key = (member.shape, member.local_shape, member.new)
        layout = by_shape.get(key) or by_shape.setdefault(key, _lay_out(work, member, tiler))
        row = [member.identity, member.first_element or 0, *layout.tilings]
        for place, domain, tiling in layout.swept:
            row[place] = len(owners[domain])
            owners[domain] += array("i", (position,)) * tiling.blocks
            elements[domain] += tiling.numel
        for size in layout.scratch:
            row.append(scratch_size)
            scratch_size += -(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        geometry.fromlist(row)
        slots.fromlist(layout.slots)
    partials_width = max((len(sweep.reductions) for sweep in method.sweeps), default=0) or 1
    width, slot_count = SCRATCH_START + len(method.scratch), len(RUNTIME_SLOTS) + len(method.slots)
    return Tables(geometry, width, slots, slot_count, owners, elements, partials_width, scratch_size)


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
            layout.swept.append(
                (TILINGS_START + len(layout.tilings) + Tiling._fields.index("first_block"), domain, tiling)
            )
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
    lead, rows, cols = {
        "elements": (lead, rows, cols),
        "rows": (1, lead, rows),
        "cols": (1, lead, cols),
        "lead": (1, 1, lead),
    }[domain]
    tile_rows = tiler.tile_rows(cols, reduces_cols and domain == "elements")
    return Tiling(lead * rows * cols, lead, rows, cols, tile_rows, 0, lead * -(-rows // tile_rows))
