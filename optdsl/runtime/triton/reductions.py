"""Reductions in a fixed order and without atomics: lanes within a tile, then tiles in float64."""

import triton
import triton.language as tl

from optdsl.runtime.triton import blocks, tensors
from optdsl.runtime.triton.arithmetic import maximum
from optdsl.runtime.triton.jit import helper, kernel

SUM, AMAX = tl.constexpr(0), tl.constexpr(1)


@helper
def _neutral(HOW: tl.constexpr, rows: tl.constexpr, cols: tl.constexpr, dtype: tl.constexpr):
    return tl.full((rows, cols), 0.0 if HOW == SUM else float("-inf"), dtype)


@helper
def _join(HOW: tl.constexpr, a, b):
    return a + b if HOW == SUM else maximum(a, b)


@helper
def _add(HOW: tl.constexpr, lanes, terms, mask):
    return tl.where(mask, _join(HOW, lanes, terms), lanes)


@helper
def _along(HOW: tl.constexpr, lanes, axis: tl.constexpr):
    if HOW == SUM:
        result = tl.sum(lanes, axis, keep_dims=True)
    else:  # `tl.max` passes over NaN
        largest = tl.max(tl.where(lanes != lanes, float("-inf"), lanes), axis, keep_dims=True)
        result = tl.where(tl.max((lanes != lanes).to(tl.int32), axis, keep_dims=True) > 0, float("nan"), largest)
    return result


@helper
def start_lanes(HOW: tl.constexpr, block, LAYOUT: tl.constexpr):
    """A running result for each place in a span. It takes the same terms whether or not the tensors are aligned."""
    return _neutral(HOW, LAYOUT.rows, LAYOUT.cols, block.zero.dtype)


@helper
def add_to_lanes(HOW: tl.constexpr, span, lanes, terms):
    return _add(HOW, lanes, terms, span.mask)


@helper
def finish_tile(HOW: tl.constexpr, block, position, lanes):
    tl.store(block.partials + position + tl.full((1, 1), 0, tl.int32), _along(HOW, lanes, None))


@helper
def finish_rows(HOW: tl.constexpr, block, row, entry, lanes, LAYOUT: tl.constexpr):
    rows, has_row = blocks.rows_from(block, row, LAYOUT, True)
    blocks.store_by_row(entry + block.rows_part + rows, _along(HOW, lanes, 1), has_row, LAYOUT.cols // LAYOUT.vector)


@helper
def finish_cols(HOW: tl.constexpr, block, by_tile, lanes, LAYOUT: tl.constexpr):
    """The tile is one span wide. In a stack, each row of `lanes` already holds the results of one matrix."""
    cols = tl.arange(0, LAYOUT.cols)[None, :]
    places, has_col = by_tile + block.cols_part + block.first_col + cols, cols < block.width
    if LAYOUT.is_stack:
        tl.store(places, lanes, block.has_lead & has_col)
    else:
        tl.store(places, _along(HOW, lanes, 0), has_col)


@kernel
def gradient_squares(tables, LAYOUT: tl.constexpr, FORMAT_2: tl.constexpr):
    block = blocks.tile(tables, LAYOUT)
    gradient = tensors.tensor(block, blocks.GRADIENT_COLUMN, FORMAT_2)
    lanes = start_lanes(SUM, block, LAYOUT)
    for aligned in tl.static_range(2):
        for row in range(block.first_row, blocks.stop_row(block, aligned), LAYOUT.rows):
            for col in range(0, block.width, LAYOUT.cols):
                span = blocks.span(block, row, col, LAYOUT, aligned)
                g = tensors.load(block, span, gradient, FORMAT_2, aligned)
                lanes = add_to_lanes(SUM, span, lanes, g * g)
    finish_tile(SUM, block, 0, lanes)


# It serves every rule, so what differs between rules is an argument that is not specialised on.
@triton.jit(do_not_specialize=["count", "member_width", "tiling", "slot_count", "partials_width"])
def combine_tiles(
    tables,
    count,
    member_width,
    tiling,
    slot_count,
    partials_width,
    HOW: tl.constexpr,
    MEMBERS: tl.constexpr,
    TILES: tl.constexpr,
):
    """`tables.owners` has a pair for each reduction: its place among a tile's partial results, and its slot."""
    pair = tables.owners + 2 * tl.program_id(1)
    position = tl.program_id(0).to(tl.int64) * MEMBERS + tl.arange(0, MEMBERS)[:, None]
    tilings = tables.members + position * member_width + tiling
    first = tl.load(tilings + blocks.FIRST_BLOCK, position < count, 0)
    tiles = tl.load(tilings + blocks.BLOCKS, position < count, 0)
    partials = tables.partials + tl.load(pair)
    lanes = _neutral(HOW, MEMBERS, TILES, tl.float64)
    for start in range(0, tl.max(tiles), TILES):
        index = tl.arange(0, TILES)[None, :] + start
        terms = tl.load(partials + (first + index) * partials_width, index < tiles)
        lanes = _add(HOW, lanes, terms.to(tl.float64), index < tiles)
    tl.store(tables.slots + position * slot_count + tl.load(pair + 1), _along(HOW, lanes, 1), position < count)


@kernel
def combine_parts(tables, HOW: tl.constexpr, PARTS: tl.constexpr, RESULTS: tl.constexpr):
    """Joins the results of the tiles that share a row or a column. `tables.owners` has each program's job."""
    job = tables.owners + 5 * tl.program_id(0).to(tl.int64)
    source, target = tables.scratch + tl.load(job), tables.scratch + tl.load(job + 1)
    remaining, parts, stride = tl.load(job + 2), tl.load(job + 3), tl.load(job + 4)
    at = tl.arange(0, RESULTS)[None, :]
    lanes = _neutral(HOW, PARTS, RESULTS, tl.float64)
    for start in range(0, parts, PARTS):
        part = tl.arange(0, PARTS)[:, None] + start
        mask = (part < parts) & (at < remaining)
        lanes = _add(HOW, lanes, tl.load(source + part * stride + at, mask).to(tl.float64), mask)
    tl.store(target + at, _along(HOW, lanes, 0).to(target.dtype.element_ty), at < remaining)
