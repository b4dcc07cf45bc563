"""Checks what every pass must leave true. A failure here is a fault of the compiler, never of a spec."""

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.operations import Kind
from optdsl.compiler.rule import Method, Statement

_LOGIC = (op.BOTH, op.EITHER, op.NEGATE, op.INDICATOR)


class VerificationError(Exception):
    pass


def verify(method: Method) -> None:
    defined: dict[Symbol, Statement] = {}
    for statement in method.statements:
        if fault := _fault(statement, defined):
            raise VerificationError(f"{statement.symbol} = {statement.expr} {fault}")
        defined[statement.symbol] = statement
    for name, symbol in method.results.items():
        if symbol not in defined or defined[symbol].is_condition or defined[symbol].loops:
            raise VerificationError(f"the result '{name}' is not a finished number")
    for check in method.checks:
        test = defined.get(check.condition)
        if test is None or not (test.is_condition and test.level.is_host):
            raise VerificationError(f"the check '{check.text}' cannot be decided on the host")


def _fault(statement: Statement, defined: dict[Symbol, Statement]) -> str | None:
    operation = statement.op
    if statement.symbol in defined:
        return "is assigned twice"
    if operation.arity not in (None, len(statement.args)):
        return "has the wrong number of operands"
    for position, arg in enumerate(statement.args):
        if arg not in defined:
            return f"uses {arg} before it is assigned"
        if defined[arg].is_condition != (operation in _LOGIC or (operation is op.SELECT and position == 0)):
            return f"takes {arg} as the wrong type"
        if operation.kind is Kind.ELEMENTWISE and defined[arg].level.varies not in statement.level.varies:
            return f"varies with less than {arg}"
    return None
