"""Statements as ordinary SymPy: one operation at a time, or a few together."""

from functools import cache, lru_cache
from typing import Any

import sympy
from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.operations import Kind, Operation
from optdsl.compiler.rule import Method, Statement

_EXPANDED_OPERATIONS = 8
_ARITHMETIC = (op.ADD, op.SUB, op.MUL, op.DIV, op.NEG, op.POW)

# `step` is written as one more than this, so that `beta**step` shows its factor `beta`.
EARLIER_STEPS = Symbol("earlier_steps", nonnegative=True, integer=True)


@cache
def _placeholder(position: int) -> Symbol:
    return Symbol(f"x{position}")


@cache
def _template(operation: Operation, positions: tuple[int, ...]) -> Any:
    assert operation.mathematics is not None
    return sympy.sympify(operation.mathematics(*map(_placeholder, positions)))


def formula(statement: Statement) -> tuple[Any, dict[Symbol, Symbol]]:
    """An elementwise statement's mathematics, and the operand that each of its symbols stands for.

    Equal operands share a symbol, which is how SymPy sees that `x * x` is a square.
    """
    positions = tuple(map(statement.args.index, statement.args))
    return _template(statement.op, positions), {_placeholder(i): statement.args[i] for i in positions}


def factored(method: Method, statement: Statement) -> Any:
    """The statement and the arithmetic just before it as one fraction, in which related terms have cancelled."""
    room = _EXPANDED_OPERATIONS

    def expand(current: Statement) -> Any:
        nonlocal room
        if current.op is op.STEP:
            return EARLIER_STEPS + 1
        if current.op is op.CONSTANT and abs(current.detail) <= 64 and current.detail % 1 == 0:
            return sympy.Integer(int(current.detail))
        is_large_power = current.op is op.POW and not method[current.args[1]].level.varies
        if current.op not in _ARITHMETIC or is_large_power or room == 0:
            return current.symbol
        room -= 1
        assert current.op.kind is Kind.ELEMENTWISE and current.op.mathematics is not None
        return current.op.mathematics(*(expand(method[arg]) for arg in current.args))

    return _factor(expand(statement))


@lru_cache(maxsize=1024)
def _factor(expr: Any) -> Any:
    split = expr.replace(lambda e: e.is_Pow and e.exp == EARLIER_STEPS + 1, lambda e: e.base * e.base**EARLIER_STEPS)
    numerator, denominator = split.as_numer_denom()
    return sympy.factor_terms(sympy.expand_mul(numerator), fraction=False) / denominator
