"""What one program of a launch works on: some members for a scalar program, a tile of one member for a sweep."""

from typing import Any, NamedTuple

import triton.language as tl

from optdsl import interface
from optdsl.runtime.backend import tables
from optdsl.runtime.triton.jit import helper

GRADIENT_COLUMN, STEP_COLUMN = tl.constexpr(interface.GRADIENT_COLUMN), tl.constexpr(interface.STEP_COLUMN)
GRADIENT_FACTOR, _SKIP = (tl.constexpr(interface.RUNTIME_NUMBERS.index(name)) for name in ("gradient_factor", "skip"))
SCRATCH_START = tl.constexpr(tables.SCRATCH_START)
IDENTITY, FIRST_ELEMENT, FIRST_NUMBER = (
    tl.constexpr(tables.Heading._fields.index(name)) for name in ("identity", "first_element", "first_number")
)
NUMEL, LEAD, ROWS, COLS, TILE_ROWS, FIRST_BLOCK, BLOCKS = (
    tl.constexpr(tables.Tiling._fields.index(name))
    for name in ("numel", "lead", "rows", "cols", "tile_rows", "first_block", "blocks")
)


class Tables(NamedTuple):
    """A kernel's only argument that is not constant. It holds no integer, which Triton would specialise on."""

    # A row for each member: its geometry, then its addresses. The gradient's place holds the bitwise `or` of the
    # addresses of the other tensors that are swept.
    members: Any
    gradients: Any
    numbers: Any
    slots: Any
    scratch: Any
    partials: Any
    owners: Any  # the member of each tile; for a scalar program that of each lane, or -1


class Layout(NamedTuple):
    """The constants of one kernel."""

    member_width: int
    addresses: int  # where they start in a member's row
    slot_count: int
    partials_width: int
    tiling: int  # where that of the sweep's domain starts in a member's row
    is_flat: bool
    obeys_skip: bool
    rows: int  # of a span
    cols: int  # of a span, or the members of a scalar program
    slow_rows: int  # of a span in the loop that takes one element at a time
    slow_cols: int
    vector: int  # neighbouring elements that one thread loads at once
    mixes_widths: bool  # so the thread that stores an element need not be the one that loaded it


class Members(NamedTuple):
    """The members of one scalar program, one in each lane. `numbers`, `slots` and `addresses` point to their rows."""

    zero: Any  # in the type of the arithmetic
    numbers: Any
    slots: Any
    addresses: Any
    mask: Any


class Tile(NamedTuple):
    """The part of one member that one program of a sweep covers, with pointers to the member's rows."""

    zero: Any
    numbers: Any
    slots: Any
    addresses: Any
    geometry: Any
    gradient: Any
    scratch: Any
    partials: Any
    index: Any
    lead: Any
    first_row: Any  # counted through all of the member's matrices
    stop_row: Any
    cols: Any
    width: Any  # less than `cols` where a flat parameter or a vector ends
    is_aligned: Any


class Span(NamedTuple):
    """The elements in flight at once."""

    col: Any  # the first
    stride: Any
    rows: Any
    starts: Any  # of its rows, from the member's start
    lanes: Any  # 32-bit offsets along a row, which cost no register each
    has_row: Any
    has_col: Any
    mask: Any


@helper
def _is_skipped(tables):
    return tl.load(tables.numbers + _SKIP).to(tl.int64, bitcast=True) != 0


@helper
def members(tables, LAYOUT: tl.constexpr):
    position = tl.load(tables.owners + tl.program_id(0) * LAYOUT.cols + tl.arange(0, LAYOUT.cols)).to(tl.int64)
    mask = position >= 0
    if LAYOUT.obeys_skip:
        mask = tl.where(_is_skipped(tables), -1, position) >= 0
    position = tl.maximum(position, 0)  # spare lanes repeat the first member, and store nothing
    geometry = tables.members + position * LAYOUT.member_width
    numbers = tables.numbers + tl.load(geometry + FIRST_NUMBER)
    slots = tables.slots + position * LAYOUT.slot_count
    return Members(tl.full((), 0, tl.float64), numbers, slots, geometry + LAYOUT.addresses, mask)


@helper
def tile(tables, LAYOUT: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    position = tl.load(tables.owners + block).to(tl.int64)
    geometry = tables.members + position * LAYOUT.member_width
    tiling, addresses = geometry + LAYOUT.tiling, geometry + LAYOUT.addresses
    index, cols = block - tl.load(tiling + FIRST_BLOCK), tl.load(tiling + COLS)
    if LAYOUT.is_flat:
        lead, first_row, stop = index * 0, index, index + 1
        width = tl.minimum(cols, tl.load(tiling + NUMEL) - index * cols)
    else:
        rows, tile_rows = tl.load(tiling + ROWS), tl.load(tiling + TILE_ROWS)
        per_matrix = (rows + tile_rows - 1) // tile_rows
        lead = index // per_matrix
        first_row = lead * rows + (index - lead * per_matrix) * tile_rows
        # The tile of a vector's short last row comes out as the first of one more matrix.
        width = tl.minimum(cols, tl.load(tiling + NUMEL) - first_row * cols)
        stop = tl.where(width < cols, first_row + 1, tl.minimum(first_row + tile_rows, (lead + 1) * rows))
    if LAYOUT.obeys_skip:
        stop = tl.where(_is_skipped(tables), first_row, stop)
    gradient = tl.load(tables.gradients + position)
    is_aligned = (gradient | tl.load(addresses + GRADIENT_COLUMN)) & 15 | width % LAYOUT.vector == 0
    return Tile(
        tl.full((), 0, tables.scratch.dtype.element_ty),
        tables.numbers + tl.load(geometry + FIRST_NUMBER),
        tables.slots + position * LAYOUT.slot_count,
        addresses,
        geometry,
        gradient,
        tables.scratch,
        tables.partials + block * LAYOUT.partials_width,
        index,
        lead,
        first_row,
        stop,
        cols,
        width,
        is_aligned,
    )


@helper
def stop_row(block, aligned: tl.constexpr):
    """A sweep's loop is compiled twice, with and without 16-byte accesses. It is empty in the one that does not fit."""
    return tl.where(block.is_aligned.to(tl.int32) == aligned, block.stop_row, block.first_row)


@helper
def rows_from(row, LAYOUT: tl.constexpr, aligned: tl.constexpr):
    return tl.arange(0, LAYOUT.rows if aligned else LAYOUT.slow_rows).to(tl.int64)[:, None] + row


@helper
def span(block, row, col, LAYOUT: tl.constexpr, aligned: tl.constexpr):
    stride, stop = block.cols, block.width
    if aligned:  # changes no value, and lets the compiler see that vectors are whole
        stride, stop = stride // LAYOUT.vector * LAYOUT.vector, stop // LAYOUT.vector * LAYOUT.vector
    rows = rows_from(row, LAYOUT, aligned)
    lanes = tl.arange(0, LAYOUT.cols if aligned else LAYOUT.slow_cols)[None, :]
    has_row, has_col = rows < block.stop_row, lanes < tl.minimum(stop - col, LAYOUT.cols).to(tl.int32)
    mask = has_col if LAYOUT.rows == 1 else has_row & has_col
    return Span(col, stride, rows, rows * stride + col, lanes, has_row, has_col, mask)


@helper
def number(block, index):
    return tl.load(block.numbers + index).to(block.zero.dtype)


@helper
def slot(block, index):
    return tl.load(block.slots + index).to(block.zero.dtype)


@helper
def store_slot(block, index, value):
    tl.store(block.slots + index, value.to(tl.float64), block.mask)


@helper
def _scalar_place(block, column):
    return tl.load(block.addresses + column).to(tl.pointer_type(tl.float64))


@helper
def scalar(block, column):
    return tl.load(_scalar_place(block, column))


@helper
def store_scalar(block, column, value):
    tl.store(_scalar_place(block, column), value.to(tl.float64), block.mask)


@helper
def count_step(block):
    place = _scalar_place(block, STEP_COLUMN)
    tl.store(place, tl.load(place) + 1, block.mask)
