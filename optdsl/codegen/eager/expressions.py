"""How the eager back end spells values, and lays out loops."""

from collections.abc import Iterable
from dataclasses import replace

from sympy import Symbol

from optdsl.codegen.conditions import Conditions, Logic
from optdsl.codegen.expressions import Expressions
from optdsl.codegen.lines import Line, own_origin, quoted
from optdsl.codegen.text import LINE_LENGTH, Text, literal
from optdsl.compiler import operations as op
from optdsl.compiler.guards import Guard
from optdsl.compiler.levels import Level, Varies
from optdsl.compiler.operations import Binding, Kind
from optdsl.compiler.products import ONE, ZERO
from optdsl.compiler.rule import Statement
from optdsl.interface import COUNT, Width

LOGIC = Logic("variant.{lower}")
HOST_INPUTS = (op.QUESTION, op.FACT, op.STEP, op.IS_NEW)

_MIRRORED = {op.LT: op.GT, op.LE: op.GE, op.GT: op.LT, op.GE: op.LE, op.EQ: op.EQ, op.NE: op.NE}
_OPPOSITE = {op.EQ: op.NE, op.NE: op.EQ}  # NaN denies the orderings theirs


def narrowed(code: str, width: Width | None) -> str:
    return f"frame.narrow({code}{'' if width == 'narrow' else ', ' + literal(width)})" if width else code


class EagerExpressions(Expressions):
    """The code serves one parameter or a stack of them, in which a number for each is a tensor with all its axes."""

    spells_reductions = True

    def print(self, statement: Statement) -> Text:
        if statement.op in _MIRRORED and self.plan.method[statement.args[0]].op is op.CONSTANT:
            statement = replace(statement, expr=_MIRRORED[statement.op].node(*statement.args[::-1], evaluate=False))
        if statement.op in op.PRODUCTS:
            return self._product(statement)
        if statement.op is op.TRANSPOSE:
            return Text(f"{self.text(statement.args[0]).within(Binding.ATOM)}.mT")
        width = self.plan.widths.get(statement.symbol) if statement.symbol in self.plan.staging.in_torch else None
        if width and statement.op in (op.NARROW, op.MUL, op.DIV):
            text = self.text(statement.args[0]) if statement.op is op.NARROW else super().print(statement)
            return Text(narrowed(text.code, width))
        return super().print(statement)

    def _product(self, statement: Statement) -> Text:
        y, z, *others = statement.args
        keywords = zip(("alpha", "addend", "beta", "diagonal"), others, (ONE, ZERO, ONE, ZERO), strict=False)
        given = [f"{name}={self.use(symbol)}" for name, symbol, default in keywords if symbol != default]
        given += ["symmetric=True"] * statement.detail
        function = "runtime.Product" if statement.symbol in self.plan.final_products else "frame.product"
        return Text(f"{function}({', '.join((self.use(y), self.use(z), *given))})")

    def constant(self, value: float | bool) -> Text:
        return Text(literal(value))

    def spelling(self, statement: Statement) -> str:
        if statement.op is op.INDICATOR and not statement.level.is_tensor:
            return "ops.indicator({0})"
        if statement.op is op.BFLOAT16 and statement.symbol in self.plan.staging.in_torch:
            return "ops.to_bfloat16({0})"
        if statement.op.kind is Kind.REDUCTION and statement.detail is None:
            return statement.op.eager.replace("{detail}", "frame.axes")
        return statement.op.eager

    def static_choice(self, flag: str, if_true: Text, if_false: Text) -> Text:
        return Text(f"{if_true.within(Binding.COMPARISON)} if {LOGIC.name(flag)} else {if_false.code}", Binding.CHOICE)

    def operand(self, statement: Statement, position: int) -> Text:
        text = self._converted(statement, position)
        return Text(f"lambda: {text.code}", Binding.CHOICE) if self._is_deferred(statement, position, text) else text

    def _is_deferred(self, statement: Statement, position: int, text: Text) -> bool:
        """Whether to print this side of a `where` as a lambda, so that a condition on numbers can skip it."""
        if statement.op is not op.SELECT or position == 0 or self.plan.variants.is_static(statement):
            return False
        on_numbers = not self.plan.method[statement.args[0]].level.is_tensor
        return on_numbers and statement.level.is_tensor and not text.code.isidentifier()

    def _converted(self, statement: Statement, position: int) -> Text:
        symbol, plan = statement.args[position], self.plan
        if statement.op is op.SELECT and position > 0 and self._needs_spreading(symbol, statement.level):
            return self.spread(symbol, statement.level)
        is_narrow = symbol in plan.widths and statement.symbol in plan.staging.in_torch
        is_moved = statement.op in (op.TAKE_ALONG_DIM, op.SCATTER) and statement.symbol in plan.widths
        if is_moved and position == (2 if statement.op is op.SCATTER else 0):
            return self.text(symbol)
        # Only products run in 16 bits, and a scatter's result has the type of what it puts in.
        if (is_narrow and statement.op is not op.SELECT) or (statement.op is op.SCATTER and position == 2):
            return Text(f"frame.real({self.use(symbol)})")
        if self._would_widen(statement, symbol):
            return Text(f"frame.real({', '.join(map(self.use, (symbol, *self._rounded_operands(statement))))})")
        return self.text(symbol)

    def _would_widen(self, statement: Statement, symbol: Symbol) -> bool:
        """Whether an operand is a float64 for each parameter of a stack, which torch would widen matrices to."""
        operand = self.plan.method[symbol]
        meets_matrix = statement.level.is_tensor and statement.op.kind is Kind.ELEMENTWISE
        is_own = Varies.PARAMETER in operand.level.varies and not (operand.level.is_tensor or operand.is_condition)
        # A stack in torch code may hold several parameters. Elsewhere it is one's chunks, which share their count.
        is_common = operand.is_foreseeable and statement.symbol not in self.plan.staging.in_torch
        is_plain = is_common or symbol in self.plan.host_numbers or statement.op is op.UNIFORM
        return meets_matrix and is_own and not is_plain

    def _rounded_operands(self, statement: Statement) -> list[Symbol]:
        """The matrices whose type a stack's numbers take, if that may be bfloat16."""
        if statement.symbol not in self.plan.from_bfloat16 or statement.symbol not in self.plan.staging.in_torch:
            return []
        operands = [] if self.plan.variants.is_static(statement) else map(self.plan.method.__getitem__, statement.args)
        return [operand.symbol for operand in operands if operand.level.is_tensor and not operand.is_condition]

    def _operands(self, statement: Statement) -> list[Symbol]:
        has_numbers = any(self._would_widen(statement, arg) for arg in statement.args)
        return super()._operands(statement) + self._rounded_operands(statement) * has_numbers

    def _needs_spreading(self, symbol: Symbol, level: Level) -> bool:
        own = self.plan.method[symbol].level
        is_narrow = symbol in self.plan.widths and symbol in self.plan.staging.in_torch
        return level.domain not in (None, own.domain) and not (is_narrow and own.fills(level))

    def spread(self, symbol: Symbol, level: Level) -> Text:
        """A value in the shape of `level`, so that whatever follows finds a tensor whichever side was taken."""
        if level.domain and self._needs_spreading(symbol, level):
            return Text(f'frame.spread({self.use(symbol)}, "{level.domain.name.lower()}")')
        own = self.plan.method[symbol].level
        is_number = level.is_tensor and not own.is_tensor and symbol not in self.plan.host_numbers
        return Text(f"frame.real({self.use(symbol)})") if is_number else self.text(symbol)

    def lines(self, symbols: Iterable[Symbol], loops: tuple[Symbol, ...] = ()) -> list[Line]:
        """Assignments for those of `symbols` that have a variable, directly inside these loops."""
        method, lines = self.plan.method, []
        symbols = list(symbols)
        for statement in (method[symbol] for symbol in symbols if method[symbol].loops == loops):
            if statement.symbol in self.definitions:
                lines += self._assignment(statement)
            elif statement.op is op.LOOP:
                lines += self._loop(statement, symbols)
        return lines

    def _assignment(self, statement: Statement) -> list[Line]:
        """A long choice between variants becomes an `if` statement."""
        variants, name, guard = self.plan.variants, self.names[statement.symbol], self._live[statement.symbol]
        line = f"{name} = {self.definitions[statement.symbol]}"
        depth = 1 + len(statement.loops) + (guard != variants.guards.always)
        if not variants.is_static(statement) or 4 * depth + len(line) <= LINE_LENGTH:
            return [self.definition(statement.symbol, line)]
        lines = []
        for side, (arg, part) in enumerate(variants.operands(statement, guard), 1):
            if part:
                has_statement = self._is_written_out(arg) and self.plan.method[arg].name
                origins = self.origins(arg) if has_statement else own_origin(statement)
                lines.append(Line(part, f"{name} = {self.operand(statement, side).code}", statement.symbol, origins))
        return lines

    def _loop(self, loop: Statement, symbols: list[Symbol]) -> list[Line]:
        method, names = self.plan.method, self.names
        index, carries = method[loop.args[0]], [method[symbol] for symbol in loop.args[1::2]]
        guard = self._live[loop.symbol]
        start = [(c.args[1], f"{names[c.symbol]} = {self.spread(c.args[1], c.level).code}") for c in carries]
        following = (self.spread(symbol, c.level).code for c, symbol in zip(carries, loop.args[2::2], strict=True))
        turn = f"{', '.join(names[c.symbol] for c in carries)} = {', '.join(following)}"
        origins = {origin for symbol in loop.args[2::2] for origin in self.store(symbol, guard, turn).origins}
        inside = [*self.lines(symbols, index.loops), Line(guard, turn, loop.symbol, origins)]
        inside = [replace(line, origins=line.origins - own_origin(loop)) for line in inside]  # it is above the loop
        body = self.guarded(inside, guard, indent=8 + 8 * len(index.loops))
        counted = (
            method[symbol]
            for symbol in symbols
            if method[symbol].op.kind is Kind.ELEMENTWISE or method[symbol].op in (op.EXPAND, op.ADD_PRODUCT)
        )
        is_used = index.symbol in loop.args[2::2] or any(index.symbol in s.args for s in counted)
        is_used |= any(method[s].op is op.LOOP_CARRY and method[s].args[1] == index.symbol for s in symbols)
        header = f"for {names[index.symbol] if is_used else '_'} in ops.turns({self.use(index.args[0])}):"
        return [
            *(replace(self.store(first, guard, code), place=loop.symbol) for first, code in start),
            Line(guard, header, loop.symbol, own_origin(loop)),
            *(Line(guard, f"    {text}", loop.symbol) for text in body),
        ]

    def guarded(self, lines: Iterable[Line], within: Guard, indent: int = 8) -> list[str]:
        return Conditions(self.plan, self.names, LOGIC).guarded(quoted(lines, "#", indent), within)


class HostExpressions(EagerExpressions):
    """Values that are Python's own, so that conditions can use Python's words."""

    def text(self, symbol: Symbol) -> Text:
        if (operation := self.plan.method[symbol].op) not in HOST_INPUTS:
            return super().text(symbol)
        return Text(f"values[{literal(COUNT if operation is op.STEP else self.names[symbol])}]")

    def _chained(self, statement: Statement) -> Text | None:
        """`0 <= beta < 1`, as the author wrote it."""
        first, second = (self.plan.method[arg] for arg in statement.args)
        if not (first.op in _MIRRORED and second.op in _MIRRORED and first.args[1] == second.args[0]):
            return None
        if not all(arg in self._inline for arg in statement.args):
            return None
        low, middle, high = (self.text(arg).within(Binding.SUM) for arg in (*first.args, second.args[1]))
        return Text(second.op.eager.format(first.op.eager.format(low, middle), high), Binding.NOT)

    def print(self, statement: Statement) -> Text:
        operands = [self.text(arg) for arg in statement.args]
        if statement.op is op.BOTH and (chain := self._chained(statement)):
            return chain
        if statement.op is op.SELECT:
            test, if_true, if_false = (text.within(Binding.OR) for text in operands)
            return Text(f"{if_true} if {test} else {if_false}", Binding.CHOICE)
        if statement.op is op.NEGATE:
            denied = self.plan.method[statement.args[0]]
            if denied.op in _OPPOSITE and denied.symbol in self._inline:
                return self.print(replace(denied, expr=_OPPOSITE[denied.op].node(*denied.args, evaluate=False)))
            return Text(f"not {operands[0].within(Binding.ATOM)}", Binding.NOT)
        if statement.op in (op.BOTH, op.EITHER):
            word, binding = ("and", Binding.AND) if statement.op is op.BOTH else ("or", Binding.OR)
            parts = (text.code if text.binding == binding else text.within(Binding.NOT) for text in operands)
            return Text(f" {word} ".join(parts), binding)
        return super().print(statement)
