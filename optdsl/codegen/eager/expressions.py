"""How the eager back end spells values, and lays out loops."""

from collections.abc import Iterable

from sympy import Symbol

from optdsl.codegen.conditions import Conditions, Logic
from optdsl.codegen.expressions import Expressions, Text
from optdsl.codegen.text import literal
from optdsl.compiler import operations as op
from optdsl.compiler.guards import Guard
from optdsl.compiler.levels import Level
from optdsl.compiler.operations import Binding
from optdsl.compiler.rule import Statement

LOGIC = Logic("variant.{lower}")
Line = tuple[Guard, str]


class EagerExpressions(Expressions):
    def constant(self, value: float | bool) -> Text:
        return Text(literal(value))

    def spelling(self, statement: Statement) -> str:
        if statement.op is op.INDICATOR and not statement.level.is_tensor:
            return "ops.indicator({0})"
        if statement.op is op.BFLOAT16 and statement.symbol in self.plan.placement.in_torch:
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
        method, names, lines = self.plan.method, self.names, []
        symbols = list(symbols)
        for statement in (method[symbol] for symbol in symbols if method[symbol].loops == loops):
            symbol, guard = statement.symbol, self._live[statement.symbol]
            if symbol in self.definitions:
                lines.append((guard, f"{names[symbol]} = {self.definitions[symbol]}"))
            elif statement.op is op.LOOP:
                lines += [(guard, text) for text in self._loop(statement, symbols)]
            elif statement.op is op.LOOP_RESULT:
                carry = method[statement.args[0]].args[1 + 2 * statement.detail]
                lines.append((guard, f"{names[symbol]} = {names[carry]}"))
        return lines

    def _loop(self, loop: Statement, symbols: list[Symbol]) -> list[str]:
        method, names = self.plan.method, self.names
        index, carries = method[loop.args[0]], [method[symbol] for symbol in loop.args[1::2]]
        start = [f"{names[c.symbol]} = {self.spread(c.args[1], c.level).code}" for c in carries]
        inside = self.lines(symbols, index.loops)
        body = Conditions(self.plan, names, LOGIC).guarded(inside, self._live[loop.symbol])
        following = (self.spread(symbol, c.level).code for c, symbol in zip(carries, loop.args[2::2], strict=True))
        body.append(f"{', '.join(names[c.symbol] for c in carries)} = {', '.join(following)}")
        header = f"for {names[index.symbol]} in ops.turns({self.use(index.args[0])}):  # noqa: B007, RUF100"
        return [*start, header, *(f"    {text}" for text in body)]


class HostExpressions(EagerExpressions):
    """Values that are Python's own, so that conditions can use Python's words."""

    def print(self, statement: Statement) -> Text:
        operands = [self.text(arg) for arg in statement.args]
        if statement.op is op.NEGATE:
            return Text(f"not {operands[0].within(Binding.ATOM)}", Binding.NOT)
        if statement.op in (op.BOTH, op.EITHER):
            word, binding = ("and", Binding.AND) if statement.op is op.BOTH else ("or", Binding.OR)
            parts = (text.code if text.binding == binding else text.within(Binding.NOT) for text in operands)
            return Text(f" {word} ".join(parts), binding)
        return super().print(statement)
