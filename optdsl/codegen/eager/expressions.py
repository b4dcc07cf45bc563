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
from optdsl.compiler.levels import Level
from optdsl.compiler.operations import Binding, Kind
from optdsl.compiler.rule import Statement
from optdsl.interface import COUNT

LOGIC = Logic("variant.{lower}")
HOST_INPUTS = (op.QUESTION, op.FACT, op.STEP, op.IS_NEW)

_MIRRORED = {op.LT: op.GT, op.LE: op.GE, op.GT: op.LT, op.GE: op.LE, op.EQ: op.EQ, op.NE: op.NE}
_OPPOSITE = {op.EQ: op.NE, op.NE: op.EQ}  # NaN denies the orderings theirs


class EagerExpressions(Expressions):
    def print(self, statement: Statement) -> Text:
        if statement.op in _MIRRORED and self.plan.method[statement.args[0]].op is op.CONSTANT:
            statement = replace(statement, expr=_MIRRORED[statement.op].node(*statement.args[::-1], evaluate=False))
        return self._added_product(statement) or super().print(statement)

    def _added_product(self, statement: Statement) -> Text | None:
        """`a * x + b * (y @ z)` as one call, if nothing else uses the product. Either factor may be left out."""
        if statement.op not in (op.ADD, op.SUB):
            return None
        terms = [self._scaled(arg) for arg in statement.args]
        if statement.op is op.SUB:
            terms[1] = Text(f"-{terms[1][0].within(Binding.ATOM)}"), terms[1][1]
        for (a, x), (b, product) in (terms, terms[::-1]):
            if product.op is op.MATMUL and product.symbol in self._inline and x.level.is_tensor:
                operands = (a, self.text(x.symbol), b, *map(self.text, product.args))
                return Text(f"frame.add_product({', '.join(operand.code for operand in operands)})")
        return None

    def _scaled(self, symbol: Symbol) -> tuple[Text, Statement]:
        """A term as a factor that is known on the host, and what that multiplies."""
        method = self.plan.method
        if method[symbol].op is op.MUL and symbol in self._inline:
            for factor, other in (method[symbol].args, method[symbol].args[::-1]):
                if method[factor].level.is_host:
                    return self.text(factor), method[other]
        return self.constant(1.0), method[symbol]

    def constant(self, value: float | bool) -> Text:
        return Text(literal(value))

    def spelling(self, statement: Statement) -> str:
        if statement.op is op.INDICATOR and not statement.level.is_tensor:
            return "ops.indicator({0})"
        if statement.op is op.BFLOAT16 and statement.symbol in self.plan.staging.in_torch:
            return "ops.to_bfloat16({0})"
        return statement.op.eager

    def static_choice(self, flag: str, if_true: Text, if_false: Text) -> Text:
        return Text(f"{if_true.within(Binding.COMPARISON)} if {LOGIC.name(flag)} else {if_false.code}", Binding.CHOICE)

    def operand(self, statement: Statement, position: int) -> Text:
        is_side = statement.op is op.SELECT and position > 0
        return (
            self.spread(statement.args[position], statement.level) if is_side else self.text(statement.args[position])
        )

    def spread(self, symbol: Symbol, level: Level) -> Text:
        """A value in the shape of `level`, so that whatever follows finds a tensor whichever side was taken."""
        if level.domain in (None, self.plan.method[symbol].level.domain):
            return self.text(symbol)
        return Text(f'frame.spread({self.use(symbol)}, "{level.domain.name.lower()}")')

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
            if method[symbol].op.kind is Kind.ELEMENTWISE or method[symbol].op is op.EXPAND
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
