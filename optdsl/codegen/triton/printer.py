"""Prints a Plan as Triton kernels. Tiles, storage formats, arithmetic and combines come from the runtime."""

import re
from collections import defaultdict
from collections.abc import Iterable

from optdsl.codegen.conditions import Conditions
from optdsl.codegen.flat import flat_sweeps
from optdsl.codegen.lines import Line, in_order, quoted
from optdsl.codegen.names import Names
from optdsl.codegen.text import LINE_LENGTH, render
from optdsl.codegen.triton.expressions import LOGIC, ElementExpressions, TritonExpressions
from optdsl.codegen.wrapping import wrap_python
from optdsl.compiler import operations as op
from optdsl.compiler.guards import NEVER, Guard
from optdsl.compiler.levels import Domain
from optdsl.compiler.plan import Access, Block, Memory, Plan, Role, Sweep
from optdsl.interface import GRADIENT_COLUMN, PARAMETER_COLUMN

Lines = list[tuple[Guard, str]]


def print_triton(plan: Plan, names: Names) -> str:
    kernels = []
    for index, stage in enumerate(plan.stages):
        if stage.scalars.when:
            kernels.append(_kernel(f"scalars_{index}", _Scalars(plan, names, stage.scalars).body(index)))
        for sweep in stage.sweeps:
            kernels.append(_kernel(f"sweep_{index}_{sweep.domain.name.lower()}", _Sweep(plan, names, sweep).body()))
    for index, sweep in flat_sweeps(plan).items():
        kernels.append(_kernel(f"flat_{index}_elements", _Sweep(plan, names, sweep).body()))
    return wrap_python(render("triton/templates/method.py.j2", kernels=kernels))


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _loop(head: str, body: list[str]) -> list[str]:
    return [f"for {head}:", *_indented(body)]


def _kernel(name: str, body: list[str]) -> list[str]:
    """A kernel takes only the constants that it uses."""
    code = "\n".join(line.partition("#")[0] for line in body)
    constants = sorted(set(re.findall(r"\b(?:IF|FORMAT)_\w+", code)))
    arguments = ["tables", *(f"{constant}: tl.constexpr" for constant in ("LAYOUT", *constants))]
    head = [f"def {name}({', '.join(arguments)}):"]
    if len(head[0]) > LINE_LENGTH:
        head = [f"def {name}(", *(f"    {argument}," for argument in arguments), "):"]
    return [*head, *_indented(body)]


class _Printer:
    def __init__(self, plan: Plan, names: Names, block: Block, sweep: Sweep | None = None) -> None:
        self._plan = plan
        self._names = names
        self._block = block
        self._terms = {each: plan.method[each.symbol].args[0] for each in (sweep.reductions if sweep else ())}
        roots = (*(write.symbol for write in block.writes), *self._terms.values())
        spelling = ElementExpressions if sweep and sweep.domain is Domain.ELEMENTS else TritonExpressions
        self._expressions = spelling(plan, names, block.live, (read.symbol for read in block.reads), roots)

    def _guarded(self, lines: Lines) -> list[str]:
        return Conditions(self._plan, self._names, LOGIC).guarded(lines, self._block.when)

    def _load(self, read: Access, source: str) -> tuple[Guard, str]:
        source += " != 0" * self._plan.method[read.symbol].is_condition
        return read.when, f"{self._names[read.symbol]} = {source}{self._names.remark(read.symbol, '#')}"

    def _arithmetic(self, stores: list[tuple[Access, str]], indent: int, barrier: Iterable[Line] = ()) -> Lines:
        """A store is a call that lacks its last argument, the value. Those to tensors come last, after `barrier`."""
        expressions, last = self._expressions, list(barrier)
        lines = [expressions.definition(s, f"{self._names[s]} = {code}") for s, code in expressions.definitions.items()]
        for access, call in stores:
            value = expressions.use(self._terms.get(access, access.symbol))
            line = expressions.store(access.symbol, access.when, f"{call}, {value})")
            (last if access.memory is Memory.TENSOR else lines).append(line)
        return quoted([*in_order(self._plan.method, lines), *last], "#", indent)


class _Scalars(_Printer):
    def body(self, stage: int) -> list[str]:
        plan, lines = self._plan, []
        for read in self._block.reads:
            when, line = self._load(read, f"ops.{_scalar_memory(read)}(block, {read.index})")
            is_behind = plan.uncounted(stage) if plan.method[read.symbol].op is op.STEP else NEVER
            lines += [
                (guard, text) for guard, text in ((when & is_behind, f"{line} + 1"), (when & ~is_behind, line)) if guard
            ]
        stores = [(write, f"ops.store_{_scalar_memory(write)}(block, {write.index}") for write in self._block.writes]
        lines += self._arithmetic(stores, indent=8)
        lines.append((plan.uncounted(stage) & plan.stages[stage].stores_first, "ops.count_step(block)"))
        return ["block = ops.members(tables, LAYOUT)", *self._guarded(lines)]


def _scalar_memory(access: Access) -> str:
    return "scalar" if access.memory is Memory.TENSOR else access.memory.value


class _Sweep(_Printer):
    def __init__(self, plan: Plan, names: Names, sweep: Sweep) -> None:
        super().__init__(plan, names, sweep.block, sweep)
        self._sweep = sweep
        self._tensors = {PARAMETER_COLUMN: "parameter", GRADIENT_COLUMN: "gradient", **names.tensors}
        # Values per row or column are too few to be worth a second, vectorised loop.
        self._aligned = "aligned" if sweep.domain is Domain.ELEMENTS else "False"
        self._lines: dict[str, Lines] = defaultdict(list)  # by their place among the loops
        self._opened: dict[str, Guard] = {}  # lines that find a tensor or an entry of scratch

    def body(self) -> list[str]:
        for read in self._block.reads:
            place, source = self._source(read)
            self._lines[place].append(self._load(read, source))
        stores, barrier = [], []
        for write in self._block.writes:
            if write.memory is Memory.TENSOR:
                stores.append((write, f"ops.store({self._tensor(write)}"))
                barrier = [Line(self._block.when, "ops.finish_loads(LAYOUT)")]
            elif write.width:
                stores.append((write, f"ops.store({self._tensor(write)}"))
            else:
                stores.append((write, f"ops.store_elements(span, {self._scratch(write.index, write.when)}"))
        positions = {each.symbol: index for sweep in self._plan.sweeps for index, each in enumerate(sweep.reductions)}
        stores += [(access, self._reduce(positions[access.symbol], access)) for access in self._sweep.reductions]
        self._lines["span"] += self._arithmetic(stores, indent=20, barrier=barrier)
        return self._loops()

    def _loops(self) -> list[str]:
        self._lines["tile"][:0] = [(guard, line) for line, guard in self._opened.items()]
        tile, row, span, row_end, tile_end = (
            self._guarded(self._lines[place]) for place in ("tile", "row", "span", "row_end", "tile_end")
        )
        stop, height, width = "block.stop_row", "LAYOUT.rows", "LAYOUT.cols"
        if self._sweep.domain is Domain.ELEMENTS:
            stop = "ops.stop_row(block, aligned)"
            height, width = (f"LAYOUT.{axis} if aligned else LAYOUT.slow_{axis}" for axis in ("rows", "cols"))
        span.insert(0, f"span = ops.span(block, row, col, LAYOUT, {self._aligned})")
        loops = _loop(f"col in range(0, block.width, {width})", span)
        loops = _loop(f"row in range(block.first_row, {stop}, {height})", [*row, *loops, *row_end])
        if self._sweep.domain is Domain.ELEMENTS:
            loops = _loop("aligned in tl.static_range(2)", loops)
        return ["block = ops.tile(tables, LAYOUT)", *tile, *loops, *tile_end]

    def _open(self, name: str, source: str, when: Guard) -> str:
        line = f"{name} = {source}"
        self._opened[line] = self._opened.get(line, NEVER) | when
        return name

    def _tensor(self, access: Access) -> str:
        """The arguments that a load and a store share."""
        if access.width:
            name = self._open(f"narrow__{access.index}", f"ops.scratch_tensor(block, {access.index})", access.when)
            return f"block, span, {name}, FORMAT_{access.width.upper()}, {self._aligned}"
        column = access.index
        name = self._open(f"{self._tensors[column]}__at", f"ops.tensor(block, {column}, FORMAT_{column})", access.when)
        return f"block, span, {name}, FORMAT_{column}, {self._aligned}"

    def _scratch(self, index: int, when: Guard) -> str:
        return self._open(f"scratch__{index}", f"ops.scratch(block, {index})", when)

    def _source(self, read: Access) -> tuple[str, str]:
        """The place among the loops where a value is loaded, and from what."""
        if read.memory is Memory.TENSOR or read.width:
            source = f"ops.load({self._tensor(read)})"
            if read.index == GRADIENT_COLUMN and not read.width:
                source += " * " + self._open("gradient__factor", "ops.number(block, ops.GRADIENT_FACTOR)", read.when)
            return "span", source
        if read.memory is not Memory.SCRATCH:
            return "tile", f"ops.{read.memory.value}(block, {read.index})"
        entry = self._scratch(read.index, read.when)
        return {
            Role.LEAD: ("tile", f"ops.load_lead(block, {entry})"),
            Role.ROW: ("row", f"ops.load_rows(block, row, {entry}, LAYOUT, {self._aligned})"),
            Role.COL: ("span", f"ops.load_cols(block, span, {entry})"),
            Role.ELEMENT: ("span", f"ops.load_elements(span, {entry})"),
        }[read.role]

    def _reduce(self, position: int, reduction: Access) -> str:
        """Sets the reduction up and finishes it. Returns the call that adds a term."""
        plan, statement = self._plan, self._plan.method[reduction.symbol]
        how, lanes = f"ops.{statement.op.name.upper()}", f"lanes__{position}"
        start = f"{lanes} = ops.start_lanes({how}, block, LAYOUT)"
        if reduction.role is Role.COL:
            by_tile = self._scratch(len(plan.scratch) + plan.column_reductions.index(reduction), reduction.when)
            steps = {"tile": start, "tile_end": f"ops.finish_cols({how}, block, {by_tile}, {lanes}, LAYOUT)"}
        elif reduction.role is Role.ROW:
            entry = self._scratch(reduction.index, reduction.when)
            steps = {"row": start, "row_end": f"ops.finish_rows({how}, block, row, {entry}, {lanes}, LAYOUT)"}
        else:
            steps = {"tile": start, "tile_end": f"ops.finish_tile({how}, block, {position}, {lanes})"}
        for place, line in steps.items():
            self._lines[place].append((reduction.when, line))
        return f"{lanes} = ops.add_to_lanes({how}, span, {lanes}"
