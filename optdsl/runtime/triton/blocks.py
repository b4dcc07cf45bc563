"""What one program of a launch works on: some members for a scalar program, a tile of one member for a sweep."""

from typing import Any, NamedTuple

import triton.language as tl

from optdsl import interface
from optdsl.runtime.backend import tables
from optdsl.runtime.triton.jit import helper

GRADIENT_COLUMN, STEP_COLUMN = tl.constexpr(interface.GRADIENT_COLUMN), tl.constexpr(interface.STEP_COLUMN)
GRADIENT_FACTOR, _SKIP = (tl.constexpr(interface.RUNTIME_NUMBERS.index(name)) for name in ("gradient_factor", "skip"))
SCRATCH_START = tl.constexpr(tables.SCRATCH_START)
IDENTITY, FIRST_ELEMENT, FIRST_NUMBER, GAP, INDEX_GAP, PACE = (
    tl.constexpr(tables.Heading._fields.index(name))
    for name in ("identity", "first_element", "first_number", "gap", "index_gap", "pace")
)
NUMEL, LEAD, ROWS, COLS, TILE_LEAD, TILE_ROWS, TILE_COLS, FIRST_BLOCK, BLOCKS = (
    tl.constexpr(tables.Tiling._fields.index(name))
    for name in ("numel", "lead", "rows", "cols", "tile_lead", "tile_rows", "tile_cols", "first_block", "blocks")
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
    owners: Any  # each program's member and its tile there; for a scalar program each lane's member, or -1


class Layout(NamedTuple):
    """The constants of one kernel."""

    member_width: int
    addresses: int  # where they start in a member's row
    slot_count: int
    partials_width: int
    tiling: int  # where that of the sweep's domain starts in a member's row
    is_flat: bool
    is_stack: bool  # a span is the same row of several small matrices
    obeys_skip: bool
    rows: int  # of a span
    cols: int  # of a span, or the members of a scalar program
    slow_rows: int  # of a span in the loop that takes one element at a time
    slow_cols: int
    vector: int  # neighbouring elements that one thread loads at once
    mixes_widths: bool = False  # so the thread that stores an element need not be the one that loaded it
    coded: bool = False  # a sweep over elements with coded state, whose root and division may be approximate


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
    lead: Any  # its matrix. In a stack, that of each row of a span
    has_lead: Any  # in a stack, whether a row of a span has one
    rows: Any  # of a matrix
    first_row: Any  # counted through all of the member's matrices. In a stack, these two only count the loop's turns
    stop_row: Any
    cols: Any
    first_col: Any
    width: Any
    rows_part: Any  # where its parts of the rows' sums start in their entry of scratch
    cols_part: Any  # and those of the columns'
    is_aligned: Any


class Span(NamedTuple):
    """The elements in flight at once."""

    col: Any  # the first
    stride: Any
    rows: Any
    starts: Any  # of its rows, from the member's start
    lanes: Any  # 32-bit offsets along a row, which cost no register each
    has_row: Any
    mask: Any
    count: Any  # of the lanes that have a column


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
    owner = tables.owners + 2 * tl.program_id(0).to(tl.int64)
    position, index = tl.load(owner).to(tl.int64), tl.load(owner + 1)
    geometry = tables.members + position * LAYOUT.member_width
    tiling, addresses = geometry + LAYOUT.tiling, geometry + LAYOUT.addresses
    cols = tl.load(tiling + COLS)
    if LAYOUT.is_flat:  # a piece of row 0, so that the compiler can drop the loop over rows and its registers
        first_row, first_col = cols * 0, index * cols
        stop, width = first_row + 1, tl.minimum(cols, tl.load(tiling + NUMEL) - first_col)
        lead, has_lead, rows, rows_part, cols_part = first_row, first_row, first_row, first_row, first_row
    else:
        count, rows = tl.load(tiling + LEAD), tl.load(tiling + ROWS)
        tile_rows, tile_cols = tl.load(tiling + TILE_ROWS), tl.load(tiling + TILE_COLS)
        across, down = tl.maximum((cols + tile_cols - 1) // tile_cols, 1), (rows + tile_rows - 1) // tile_rows
        band = index // across.to(tl.int32)
        lead = (band // down.to(tl.int32)).to(tl.int64)
        left, above = index - band * across, band - lead * down
        first_col = left * tile_cols
        width = tl.minimum(tile_cols, cols - first_col)
        if LAYOUT.is_stack:
            tile_lead, lane = tl.load(tiling + TILE_LEAD), tl.arange(0, LAYOUT.rows)[:, None]
            first_lead = lead * tile_lead
            has_lead = lane < tl.minimum(tile_lead, count - first_lead).to(tl.int32)
            lead = first_lead + tl.where(has_lead, lane, 0)
            first_row, stop = rows * 0, rows * LAYOUT.rows
        else:
            first_row, has_lead = lead * rows + above * tile_rows, lead < count
            # The tile of a cut row's short end comes out as the first of one more matrix.
            stop = tl.where(has_lead, tl.minimum(first_row + tile_rows, (lead + 1) * rows), first_row + 1)
            width = tl.where(has_lead, width, tl.load(tiling + NUMEL) - first_row * cols)
        rows_part, cols_part = left * count * rows, (above * count + lead) * cols
    if LAYOUT.obeys_skip:
        stop = tl.where(_is_skipped(tables), first_row, stop)
    gradient = tl.load(tables.gradients + position)
    is_aligned = (gradient | tl.load(addresses + GRADIENT_COLUMN)) & 15 | (width | cols) & LAYOUT.vector - 1 == 0
    return Tile(
        tl.full((), 0, tables.scratch.dtype.element_ty),
        tables.numbers + tl.load(geometry + FIRST_NUMBER),
        tables.slots + position * LAYOUT.slot_count,
        addresses,
        geometry,
        gradient,
        tables.scratch,
        tables.partials + (tl.load(tiling + FIRST_BLOCK) + index) * LAYOUT.partials_width,
        lead,
        has_lead,
        rows,
        first_row,
        stop,
        cols,
        first_col,
        width,
        rows_part,
        cols_part,
        is_aligned,
    )


@helper
def stop_row(block, aligned: tl.constexpr):
    """A sweep's loop is compiled twice, with and without 16-byte accesses. It is empty in the one that does not fit."""
    return tl.where(block.is_aligned.to(tl.int32) == aligned, block.stop_row, block.first_row)


@helper
def rows_from(block, row, LAYOUT: tl.constexpr, aligned: tl.constexpr):
    """The rows of a span, and which of them are in the tile."""
    if LAYOUT.is_stack:
        rows, has_row = block.lead * block.rows + row // LAYOUT.rows, block.has_lead
    else:
        rows = tl.arange(0, LAYOUT.rows if aligned else LAYOUT.slow_rows).to(tl.int64)[:, None] + row
        has_row = rows < block.stop_row
    return rows, has_row


@helper
def span(block, row, col, LAYOUT: tl.constexpr, aligned: tl.constexpr):
    stride, first, stop = block.cols, block.first_col, block.width
    if aligned:  # changes no value, and lets the compiler see that vectors are whole
        stride, stop = stride // LAYOUT.vector * LAYOUT.vector, stop // LAYOUT.vector * LAYOUT.vector
        first = first // LAYOUT.vector * LAYOUT.vector
    rows, has_row = rows_from(block, row, LAYOUT, aligned)
    lanes = tl.arange(0, LAYOUT.cols if aligned else LAYOUT.slow_cols)[None, :]
    count = tl.minimum(stop - col, LAYOUT.cols).to(tl.int32)
    has_col = lanes < count
    if LAYOUT.coded or LAYOUT.vector == 1:
        col = tl.minimum(col, stride)  # changes no value, and stops the compiler keeping an address for each element
    mask = has_col if LAYOUT.rows == 1 else has_row & has_col
    return Span(first + col, stride, rows, rows * stride + (first + col), lanes, has_row, mask, count)


@helper
def store_by_row(places, values, has_row, THREADS: tl.constexpr):
    """Stores one value for each row of a span, from the first of the `THREADS` that share the row.

    For a plain store, Triton would hand the values to other threads, between two barriers.
    """
    thread = tl.arange(0, THREADS)[None, :]
    tl.store(places + thread, values, has_row & (thread == 0))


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
