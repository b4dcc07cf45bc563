"""A method's kernels with their constants, for one variant and one set of formats, and the shapes of their work."""

import importlib
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from optdsl.interface import RUNTIME_SLOTS
from optdsl.runtime.backend.runner import Work
from optdsl.runtime.backend.tables import Tiler, Widths, tiling_start
from optdsl.runtime.params import storage
from optdsl.runtime.rule.description import Domain, Sweep
from optdsl.runtime.triton import reductions
from optdsl.runtime.triton.blocks import Layout
from optdsl.runtime.triton.jit import INTERPRETED
from optdsl.runtime.triton.tensors import format_constant

FLAT_BLOCK = 4096
_ROWS_FOR_COLUMNS = 32  # keeps the partial column sums small beside the parameter
_MOST_REGISTERS = 168  # of a thread, so that three programs fit on a multiprocessor


class Shapes(NamedTuple):
    """What a program has in flight at once."""

    members: int  # of a scalar program
    threads: int  # of a sweep over elements, each with a vector of them
    small_span: int  # of a sweep over values per row, column or matrix, one for each thread
    tile_combine: tuple[int, int]  # members, tiles
    col_combine: tuple[int, int]  # tiles, columns


# They are fixed, because tuning would step live weights.
DEVICE_SHAPES = Shapes(32, 128, 512, (1, 512), (16, 32))
# The interpreter pays by the operation, and hardly by the element.
INTERPRETER_SHAPES = Shapes(256, 8192, 512, (64, 16), (4, 1024))
SHAPES = INTERPRETER_SHAPES if INTERPRETED else DEVICE_SHAPES


def _tile_rows(cols: int, reduces_cols: bool) -> int:
    spans = max(-(-cols // storage.BLOCK), 1)
    return _ROWS_FOR_COLUMNS if reduces_cols else 16 if spans == 1 else 8


TILER = Tiler(FLAT_BLOCK, _tile_rows)


@dataclass(frozen=True, eq=False)
class Kernel:
    """One Triton function, with the constants that it is compiled for."""

    function: Any
    arguments: dict[str, Any]  # by keyword: constants, and options for the compiler
    over: Domain | Literal["members", "tiles", "columns"]  # what its programs are dealt out by
    pairs: tuple[int, ...] = field(default=())  # for `combine_tiles`


def _options(threads: int, is_heavy: bool = False) -> dict[str, Any]:
    """IEEE arithmetic with subnormals, and integers that wrap, as the generator for stochastic rounding needs."""
    warps = max(threads // (64 if torch.version.hip else 32), 1)
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False, "sanitize_overflow": False}
    if torch.version.hip:
        return options
    # Without a limit, ptxas spills a few registers of a heavy kernel to reach a round number.
    return options | {"enable_reflect_ftz": False, "maxnreg": _MOST_REGISTERS if is_heavy else None}


class Kernels:
    """All kernels for one kind of work: a list for each stage, and one that measures the gradients."""

    def __init__(self, work: Work, shapes: Shapes) -> None:
        method, variant = work.method, work.variant
        self.shapes = shapes
        self._work = work
        self._addresses, _, self._slot_count, self._partials_width = Widths.of(method)
        self._member_width = self._addresses + work.rule.column_count
        self._constants = {f"IF_{name.upper()}": bool(value) for name, value in variant._asdict().items()}
        self._constants |= {f"FORMAT_{column}": format_constant(form) for column, form in work.formats}  # type: ignore[misc]

        module = importlib.import_module(f"{work.rule.package}.{method.stem}_triton")
        self.stages: list[list[Kernel]] = []
        for index, stage in enumerate(method.stages):
            is_last = index == len(method.stages) - 1  # the only one that stores
            kernels = []
            if stage.scalars(variant):
                kernels.append(self._kernel(getattr(module, f"scalars_{index}"), None, is_last))
            for sweep in (sweep for sweep in stage.sweeps if sweep.when(variant)):
                function = getattr(module, f"sweep_{index}_{sweep.domain}")
                reduces = any(reduction.when(variant) for reduction in sweep.reductions)
                kernels += [self._kernel(function, sweep.domain, is_last, reduces), *self._combines(sweep)]
            self.stages.append(kernels)
        self.measure: list[Kernel] = []
        if method.takes_gradient:
            squares = self._kernel(reductions.gradient_squares, "elements", obeys_skip=False, reduces=True)
            self.measure = [squares, self._combine_tiles("elements", "sum", (0, 0))]

    def _layout(self, domain: Domain | None, obeys_skip: bool, reduces: bool) -> Layout:
        sizes = self._member_width, self._addresses, self._slot_count, self._partials_width
        if domain != "elements":
            tiling, cols = (tiling_start(domain), self.shapes.small_span) if domain else (0, self.shapes.members)
            return Layout(*sizes, tiling, False, obeys_skip, 1, cols, 1, cols, 1, False)
        threads, is_flat = self.shapes.threads, not self._work.in_rows
        widths = {form.dtype.itemsize for _, form in self._work.formats}
        vector = 16 // max(min(widths), 2)  # sixteen 8-bit codes to a thread would not fit in its registers
        cols = min(threads * vector, FLAT_BLOCK if is_flat else storage.BLOCK)
        rows = 1 if is_flat else min(threads * vector // cols, _ROWS_FOR_COLUMNS)
        if reduces:  # a sum must not depend on where the tensors lie
            slow = rows, cols
        else:  # narrow, since this rare loop would set the number of registers for the common one too
            narrow = cols if 1 in widths else min(threads, cols)  # a block of codes is seen whole
            slow = max(min(threads // narrow, rows), 1), narrow
        span = rows, cols, *slow
        return Layout(*sizes, tiling_start(domain), is_flat, obeys_skip, *span, vector, len(widths) > 1)

    def _kernel(self, function: Any, domain: Domain | None, obeys_skip: bool, reduces: bool = False) -> Kernel:
        """A kernel gets only the constants that it names, so no other makes it compile again."""
        layout = self._layout(domain, obeys_skip, reduces)
        constants = self._constants | {"LAYOUT": layout}
        arguments = {name: constants.get(name) for name in function.arg_names[1:]}
        if domain == "elements":
            options = _options(self.shapes.threads, layout.mixes_widths or layout.vector != 4 or not layout.is_flat)
        else:
            options = _options(layout.cols)
        return Kernel(function, arguments | options, domain or "members")

    def _combines(self, sweep: Sweep) -> list[Kernel]:
        method, kernels = self._work.method, []
        slots, scratch = [*RUNTIME_SLOTS, *method.slots], list(method.scratch)
        pairs: dict[str, list[int]] = {}
        for position, reduction in enumerate(sweep.reductions):
            if reduction.when(self._work.variant) and reduction.key in method.slots:
                pairs.setdefault(reduction.operation, []).extend((position, slots.index(reduction.key)))
            elif reduction.when(self._work.variant) and (by_tile := f"{reduction.key} by tile") in scratch:
                kernels.append(
                    self._combine_cols(reduction.operation, scratch.index(by_tile), scratch.index(reduction.key))
                )
        return kernels + [self._combine_tiles(sweep.domain, how, tuple(each)) for how, each in pairs.items()]

    def _combine(self, domain: Domain, operation: str) -> dict[str, Any]:
        how = reductions.SUM if operation == "sum" else reductions.AMAX
        arguments = {"member_width": self._member_width, "tiling": tiling_start(domain), "HOW": how.value}
        return arguments | _options(self.shapes.threads, is_heavy=True)

    def _combine_tiles(self, domain: Domain, operation: str, pairs: tuple[int, ...]) -> Kernel:
        members, tiles = self.shapes.tile_combine
        own = {"slot_count": self._slot_count, "partials_width": self._partials_width}
        own |= {"MEMBERS": members, "TILES": tiles}
        return Kernel(reductions.combine_tiles, self._combine(domain, operation) | own, "tiles", pairs)

    def _combine_cols(self, operation: str, by_tile: int, result: int) -> Kernel:
        tiles, cols = self.shapes.col_combine
        own = {"by_tile": by_tile, "result": result, "TILES": tiles, "COLS": cols}
        return Kernel(reductions.combine_cols, self._combine("elements", operation) | own, "columns")
