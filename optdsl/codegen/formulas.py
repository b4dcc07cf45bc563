"""Writes a value's expression in the spec's notation, for a comment."""

from collections.abc import Callable

from sympy import Symbol

from optdsl.codegen.text import Text
from optdsl.compiler import operations as op
from optdsl.compiler.operations import Binding, Kind
from optdsl.compiler.rule import Method

_LONGEST = 80
_DEEPEST = 6


def formula(method: Method, symbol: Symbol, name_of: Callable[[Symbol], str]) -> str:
    """As far down to named values as fits. What is left out is `...`."""

    def text(symbol: Symbol, depth: int) -> Text:
        statement = method[symbol]
        if statement.op is op.CONSTANT:
            return Text(repr(statement.detail).removesuffix(".0"))
        if statement.name or statement.hint or not statement.args:
            return Text(name_of(symbol))
        if not depth:
            return Text("...")
        operands = [text(arg, depth - 1) for arg in statement.args]
        if statement.op is op.MUL and statement.args[0] == statement.args[1]:
            return Text(f"{operands[0].within(Binding.ATOM)}**2", Binding.PRODUCT)
        if statement.op is op.POW:
            return Text("**".join(operand.within(Binding.ATOM) for operand in operands), Binding.PRODUCT)
        if (binding := statement.op.binding) is not Binding.ATOM:
            return Text(statement.op.c.format(operands[0].within(binding), operands[1].within(binding + 1)), binding)
        axis = [f"dim={statement.detail}"] * (statement.op.kind is Kind.REDUCTION and statement.detail is not None)
        return Text(f"{statement.op.name}({', '.join((*(operand.code for operand in operands), *axis))})")

    texts = (text(symbol, depth).code for depth in range(_DEEPEST, 0, -1))
    return next((code for code in texts if len(code) <= _LONGEST), "...")
