"""Prints a Plan as C. Threads, storage formats and arithmetic come from the runtime's headers."""

import math
from dataclasses import dataclass

from sympy import Symbol

from optdsl.codegen.conditions import Conditions, Logic
from optdsl.codegen.expressions import Expressions
from optdsl.codegen.flat import flat_sweeps
from optdsl.codegen.lines import Line, in_order, quoted
from optdsl.codegen.names import Names
from optdsl.codegen.text import Text, render
from optdsl.codegen.wrapping import wrap_c
from optdsl.compiler import operations as op
from optdsl.compiler.guards import NEVER, Guard
from optdsl.compiler.operations import Binding
from optdsl.compiler.plan import Access, Block, Memory, Plan, Role, Sweep
from optdsl.compiler.rule import Statement
from optdsl.interface import GRADIENT_COLUMN, PARAMETER_COLUMN

LOGIC = Logic("IF_{upper}", "!", " && ", " || ", "1", "0")


class CExpressions(Expressions):
    call_depth = 4  # the macros repeat an argument to find its type, so each level doubles what the compiler reads

    def constant(self, value: float | bool) -> Text:
        if isinstance(value, bool):
            return Text(str(int(value)))
        special = "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
        return Text(f"REAL({repr(value) if math.isfinite(value) else special})")

    def spelling(self, statement: Statement) -> str:
        return statement.op.c

    def static_choice(self, flag: str, if_true: Text, if_false: Text) -> Text:
        return Text(f"{LOGIC.name(flag)} ? {if_true.within(Binding.COMPARISON)} : {if_false.code}", Binding.CHOICE)


@dataclass(frozen=True)
class Function:
    name: str
    when: str
    lines: dict[str, list[str]]  # by their place in the template
    domain: str = ""

    @property
    def prefix(self) -> str:
        return "" if self.when == LOGIC.true else f"if ({self.when}) "


def print_c(plan: Plan, names: Names) -> str:
    printer = _Printer(plan, names)
    stages, flats = [], flat_sweeps(plan)
    for index, stage in enumerate(plan.stages):
        scalars = [printer.scalars(index, stage.scalars)] if stage.scalars.when else []
        sweeps = [printer.sweep(f"od_sweep_{index}", sweep) for sweep in stage.sweeps]
        flat = printer.sweep(f"od_flat_{index}", flats[index]) if index in flats else None
        for sweep in sweeps if flats else ():
            if sweep.domain == "OD_ELEMENTS":
                _hand_flat_members_to(flat, sweep)
        stages.append((scalars, [flat] if flat else [], sweeps))
    return wrap_c(render("c/templates/method.c.j2", stages=stages))


def _hand_flat_members_to(flat: Function | None, sweep: Function) -> None:
    """Make the sweep and its combine call their flat versions and return, for a member that is tiled flat."""
    calls = {"tile": "{}(member, tile)", "combine": "{}_combine(member, od_domain)"}
    for place, call in calls.items():
        if sweep.lines[place]:
            instead = f"{{ {call.format(flat.name)}; return; }}" if flat and flat.lines[place] else "return;"
            sweep.lines[place].insert(0, f"if (OD_FLATTENS && od_is_flat(member)) {instead}")


class _Printer:
    def __init__(self, plan: Plan, names: Names) -> None:
        self._plan = plan
        self._names = names
        self._conditions = Conditions(plan, names, LOGIC)
        self._tensors = {PARAMETER_COLUMN: "parameter", GRADIENT_COLUMN: "gradient", **names.tensors}

    def _expressions(self, block: Block, further: tuple[Symbol, ...] = ()) -> CExpressions:
        roots = (*(write.symbol for write in block.writes), *further)
        return CExpressions(self._plan, self._names, block.live, (read.symbol for read in block.reads), roots)

    def _declare(self, symbol: Symbol, number: str, text: str) -> str:
        return f"const {'int' if self._plan.method[symbol].is_condition else number} {self._names[symbol]} = {text};"

    def _load(self, block: Block, read: Access, number: str, source: str) -> str:
        source += " != 0" * self._plan.method[read.symbol].is_condition
        is_always_there = read.when == block.when or read.memory in (Memory.NUMBER, Memory.SLOT)
        guarded = source if is_always_there else f"{self._conditions.text(read.when, block.when)} ? {source} : 0"
        return self._declare(read.symbol, number, guarded) + self._names.remark(read.symbol, "//")

    def _when(self, block: Block, when: Guard, line: str) -> str:
        return line if when == block.when else f"if ({self._conditions.text(when, block.when)}) {line}"

    def _arithmetic(
        self, block: Block, expressions: CExpressions, number: str, stores: list[tuple[Access, str]], indent: int
    ) -> list[str]:
        definitions = expressions.definitions
        lines = [expressions.definition(s, self._declare(s, number, definitions[s])) for s in definitions]
        last: list[Line] = []  # tensors are stored after all arithmetic
        for access, code in stores:
            line = expressions.store(access.symbol, access.when, self._when(block, access.when, code))
            (last if access.memory is Memory.TENSOR else lines).append(line)
        return [code for _, code in quoted([*in_order(self._plan.method, lines), *last], "//", indent)]

    def _scalar_place(self, access: Access) -> str:
        if access.memory is Memory.TENSOR:
            return f"*od_scalar(member, {access.index})"
        return f"member.{access.memory.value}s[{access.index}]"

    def scalars(self, stage: int, block: Block) -> Function:
        plan, expressions = self._plan, self._expressions(block)
        lines = []
        for read in block.reads:
            is_behind = plan.uncounted(stage) & read.when if plan.method[read.symbol].op is op.STEP else NEVER
            one = "1" if is_behind == read.when else f"({self._conditions.text(is_behind, read.when)})"
            lines.append(self._load(block, read, "double", self._scalar_place(read) + f" + {one}" * bool(is_behind)))
        stores = [(write, f"{self._scalar_place(write)} = {expressions.use(write.symbol)};") for write in block.writes]
        lines += self._arithmetic(block, expressions, "double", stores, indent=4)
        if counts := plan.uncounted(stage) & plan.stages[stage].stores_first:
            lines.append(self._when(block, counts, "od_count_step(member);"))
        return Function(f"od_scalars_{stage}", self._conditions.text(block.when), {"body": lines})

    def sweep(self, name: str, sweep: Sweep) -> Function:
        block, method = sweep.block, self._plan.method
        expressions = self._expressions(block, tuple(method[r.symbol].args[0] for r in sweep.reductions))
        places = ("tile", "row", "open", "element", "close", "row_end", "tile_end", "combine")
        lines: dict[str, list[str]] = {place: [] for place in places}
        self._open_tensors(block, lines)
        for read in block.reads:
            place, source = self._source(read, lines)
            lines[place].append(self._load(block, read, "real", source))
        stores = []
        for write in block.writes:
            value = expressions.use(write.symbol)
            if write.memory is Memory.SCRATCH and not write.width:
                lines["open"].append(f"real *const od_out_{write.index} = od_scratch(member, {write.index}) + span.at;")
                store = f"od_out_{write.index}[i] = {value};"
            else:
                store = f"od_put({self._tensor(write)}, span, i, {value});"
            stores.append((write, store))
        for position, reduction in enumerate(sweep.reductions):
            term = expressions.use(method[reduction.symbol].args[0])
            stores.append((reduction, self._reduce(block, position, reduction, term, lines)))
        lines["element"] += self._arithmetic(block, expressions, "real", stores, indent=16)
        domain = sweep.domain.name
        return Function(f"{name}_{domain.lower()}", self._conditions.text(block.when), lines, f"OD_{domain}")

    def _tensor(self, access: Access) -> str:
        return f"od_narrow_{access.index}" if access.width else f"od_{self._tensors[access.index]}_tensor"

    def _open_tensors(self, block: Block, lines: dict[str, list[str]]) -> None:
        reads = {access.index: access for access in block.reads if access.memory is Memory.TENSOR}
        writes = {access.index: access for access in block.writes if access.memory is Memory.TENSOR}
        for column in sorted({*reads, *writes}):
            name = self._tensors[column]
            is_read = self._conditions.text(reads[column].when if column in reads else 0, block.when)
            lines["tile"].append(f"OD_TENSOR(od_{name}_tensor, {column}, FORMAT_{column});")
            lines["open"].append(f"od_open(od_{name}_tensor, span, {is_read});")
            if column in writes:
                lines["close"].append(self._when(block, writes[column].when, f"od_close(od_{name}_tensor, span);"))
        for access in (access for access in (*block.reads, *block.writes) if access.width):
            name, form = self._tensor(access), f"FORMAT_{str(access.width).upper()}"
            lines["tile"].append(f"OD_SCRATCH_TENSOR({name}, {access.index}, {form});")
            place, call = (
                ("open", f"od_open({name}, span, 1);")
                if access in block.reads
                else ("close", f"od_close({name}, span);")
            )
            lines[place].append(self._when(block, access.when, call))
        if GRADIENT_COLUMN in reads:
            lines["tile"].append("const real od_gradient_factor = member.numbers[OD_GRADIENT_FACTOR];")

    def _source(self, read: Access, lines: dict[str, list[str]]) -> tuple[str, str]:
        """The place in the template where a value is loaded, and from what."""
        if read.memory is Memory.TENSOR or read.width:
            factor = " * od_gradient_factor" * (read.index == GRADIENT_COLUMN and not read.width)
            return "element", f"od_get({self._tensor(read)}, span, i){factor}"
        if read.memory is not Memory.SCRATCH:
            return "tile", self._scalar_place(read)
        scratch = f"od_scratch(member, {read.index})"
        if read.role in (Role.LEAD, Role.ROW):
            return ("tile", f"{scratch}[tile.lead]") if read.role is Role.LEAD else ("row", f"{scratch}[row]")
        start = "tile.lead * tile.cols + span.col" if read.role is Role.COL else "span.at"
        lines["open"].append(f"const real *const od_in_{read.index} = {scratch} + {start};")
        return "element", f"od_in_{read.index}[i]"

    def _reduce(self, block: Block, position: int, reduction: Access, term: str, lines: dict[str, list[str]]) -> str:
        """Sets the reduction up and finishes it. Returns the line that takes one element's term."""
        how = f"OD_{self._plan.method[reduction.symbol].op.name.upper()}"
        terms, lanes, index = f"od_terms_{position}", f"od_lanes_{position}", reduction.index
        lines["tile"].append(f"real {terms}[OD_SPAN] OD_ALIGNED;")
        if reduction.role is Role.COL:
            partials = len(self._plan.scratch) + self._plan.column_reductions.index(reduction)
            steps = {
                "close": f"od_add_to_cols({how}, od_scratch(member, {partials}), {terms}, tile, row, span);",
                "combine": f"od_combine_cols({how}, member, {partials}, {index});",
            }
        elif reduction.role is Role.ROW:
            lines["row"].append(f"od_lanes {lanes} = od_start({how});")
            steps = {
                "close": f"od_add_to_lanes({how}, &{lanes}, {terms}, span);",
                "row_end": f"od_scratch(member, {index})[row] = od_finish({how}, &{lanes});",
            }
        else:
            steps = {
                "tile": f"od_start_places({how}, {terms});",
                "tile_end": f"tile.partials[{position}] = od_finish_places({how}, {terms});",
                "combine": f"member.slots[{index}] = od_combine({how}, member, od_domain, {position});",
            }
        for place, line in steps.items():
            lines[place].append(self._when(block, reduction.when, line))
        return f"od_add_to_place({how}, &{terms}[i], {term});" if "tile" in steps else f"{terms}[i] = {term};"
