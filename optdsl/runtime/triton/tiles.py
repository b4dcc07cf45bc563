"""Cuts parameters into tiles, one for each program, and picks the shape of the span that walks a tile.

A span's shape is a constant of a kernel. So a sweep is compiled, and launched, once for each shape that a bucket needs.
"""

from typing import NamedTuple

import torch

from optdsl.runtime.backend.runner import Work
from optdsl.runtime.backend.tables import Matrices, Tile, Tiling, sums_columns
from optdsl.runtime.params import storage
from optdsl.runtime.rule.description import Domain

FLAT_BLOCK = 4096  # and about the elements of most tiles
_SMALL_MATRIX = 512  # elements; smaller ones share a tile
_LARGE_MATRIX = 1 << 19
_FEWEST_PROGRAMS = 64


class Shapes(NamedTuple):
    """What a program has in flight at once."""

    members: int  # of a scalar program
    threads: int  # of a sweep
    coded_threads: int  # of one over elements with coded state. One warp finds a block's scale without a barrier
    row: int  # the usual width of a span. A row of it lies in one warp, whose sums need no barrier
    small_span: int  # of a sweep over values per row, column or matrix
    tile_combine: tuple[int, int]  # members, tiles
    part_combine: tuple[int, int]  # parts, results


# They are fixed, because tuning would step live weights.
DEVICE_SHAPES = Shapes(32, 128, 32, 128, 512, (1, 512), (64, 16))
# The interpreter pays by the operation, and hardly by the element.
INTERPRETER_SHAPES = Shapes(256, 8192, 8192, 256, 512, (64, 16), (4, 1024))


class SpanShape(NamedTuple):
    """What tells one kernel of a sweep from another."""

    cols: int  # 0 for a flat list
    is_stack: bool  # each row of the span is in another matrix

    @classmethod
    def of(cls, tiling: Tiling) -> "SpanShape":
        return cls(tiling.span_cols, tiling.tile_lead > 1)


def _ceil(size: int, unit: int) -> int:
    return -(-size // unit)


class Tiler:
    """The tiles for one kind of work. They follow from a parameter's own shape, so its sums do not depend on others."""

    def __init__(self, work: Work, shapes: Shapes, has_flat_sweeps: bool = False) -> None:
        self._shapes = shapes
        # A program's turns follow one another, so a launch over small tensors ends sooner with tiles of this size.
        self._least = min(8 * shapes.threads, FLAT_BLOCK)
        # A span must see a block of codes whole.
        self.code_block = storage.BLOCK if any(form.code for _, form in work.formats) else 0
        self.flattens = has_flat_sweeps and work.may_flatten
        # On AMD a warp is wider than a block of codes, and PTX's promises for approximations do not hold.
        self.is_coded = bool(self.code_block) and not torch.version.hip
        # Neighbours that a thread loads at once. Sixteen 8-bit codes would not fit in its registers.
        self.vector = 16 // max(min(form.dtype.itemsize for _, form in work.formats), 2)
        # A rule that sums columns has sweeps over one or two tensors, and one load of each leaves the memory idle.
        self._loads = 2 if sums_columns(work) and self.vector < 8 else 1

    def flat_block(self, numel: int) -> int:
        return self._least if numel <= FLAT_BLOCK else FLAT_BLOCK

    def threads(self, domain: Domain, span: SpanShape) -> int:
        """The fewest that a program has."""
        is_coded = self.is_coded and domain == "elements" and not span.is_stack
        return self._shapes.coded_threads if is_coded else self._shapes.threads

    def loads(self, domain: Domain, span: SpanShape) -> int:
        """The vectors of each tensor that a thread takes from a span."""
        return self._loads if domain == "elements" and span.cols and not span.is_stack else 1

    def span_size(self, domain: Domain, span: SpanShape) -> int:
        if domain != "elements":
            return self._shapes.small_span
        return min(self.threads(domain, span) * self.loads(domain, span) * self.vector, 2 * FLAT_BLOCK)

    def tile(self, domain: Domain, matrices: Matrices, reduces_cols: bool) -> Tile:
        lead, rows, cols = matrices
        usual = (self.code_block or self._shapes.row) if domain == "elements" else self._shapes.small_span
        narrow = min(1 << max(cols - 1, 0).bit_length(), usual)
        if lead > 1 and 0 < rows * cols < _SMALL_MATRIX:
            height = self.span_size(domain, SpanShape(narrow, True)) // narrow
            return Tile(min(height, FLAT_BLOCK // (rows * cols)), rows, narrow, narrow)
        size = self.span_size(domain, SpanShape(usual, False))
        if reduces_cols and rows * cols >= _LARGE_MATRIX:  # each tile leaves a part of each column's sum
            elements = 2 * FLAT_BLOCK
        elif domain == "elements" and not self.is_coded:
            elements = FLAT_BLOCK
        else:  # these have the most turns
            elements = min(max(lead * rows * cols // _FEWEST_PROGRAMS, self._least), FLAT_BLOCK)

        def spans(width: int) -> int:
            return lead * _ceil(rows, size // width) * _ceil(cols, width)

        def walked_by(width: int) -> Tile:
            height, in_a_row = size // width, max(_ceil(cols, width), 1)
            # The sums of columns stay in registers down a tile that is one span wide.
            most = 1 if reduces_cols else max(elements // (width * max(min(height, rows), 1)), 1)
            tile_cols = width * _ceil(in_a_row, _ceil(in_a_row, most))
            return Tile(1, height * max(elements // (height * tile_cols), 1), tile_cols, width)

        # Codes in one long row are cut into rows, unless the rule works along it.
        other = narrow if self.code_block and domain == "elements" else min(narrow, size, key=spans)
        # In a single tile, idle threads cost less than another kernel.
        is_better = 2 * spans(other) <= spans(usual) and Tiling.of(matrices, walked_by(usual)).blocks > 1
        return walked_by(other if is_better else usual)
