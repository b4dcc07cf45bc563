"""The change that a base makes to its parameter: new less old, with the old value cancelled before any rounding.

Subtracting in float32 would be about 1% off at a learning rate of 1e-5, and would lose the smallest updates whole.
"""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.frontend.builder import Builder, Number
from optdsl.compiler.levels import Domain


class _Line(NamedTuple):
    """A value as `factor * old + rest`."""

    factor: Number
    rest: Number


def find_change(builder: Builder, old: Symbol, new: Number, states: Collection[object]) -> Symbol:
    """The search for `old` stops at `states`, the base's new ones: taken apart, they would be computed twice."""
    change = _Cancellation(builder, old, set(states) - {new}).change(new)
    if builder.level(change).domain is not Domain.ELEMENTS:  # a reduction of it must count every element
        change = builder.apply(op.SELECT, builder.apply(op.ISFINITE, old), change, change)
    return builder.symbol(change)


class _Cancellation:
    def __init__(self, builder: Builder, old: Symbol, opaque: set[object]) -> None:
        self._builder, self._old, self._opaque = builder, old, opaque
        self._line, self._plain = cache(self._find_line), cache(self._without_zeros)

    def change(self, new: Number) -> Number:
        line = self._line(new) or _Line(0.0, new)
        return self._add(self._times(self._old, self._less_one(line.factor)), line.rest)

    def _find_line(self, value: Number) -> _Line | None:
        if value == self._old:
            return _Line(1.0, 0.0)
        if not isinstance(value, Symbol) or value in self._opaque:
            return None
        statement = self._builder.statements[value]
        if statement.level.domain is not Domain.ELEMENTS:
            return None
        match statement.op, statement.args:
            case ((op.ADD | op.SUB), (a, b)):
                return self._sum(statement.op, a, b)
            case op.NEG, (a,):
                return self._scaled(op.MUL, a, -1.0)
            case op.MUL, (a, b):
                return self._scaled(op.MUL, a, b) or self._scaled(op.MUL, b, a)
            case op.DIV, (a, b):
                return self._scaled(op.DIV, a, b)
            case op.LERP, (a, b, weight):
                return self._between(a, b, weight)
            case op.SELECT, (condition, a, b):
                return self._choice(condition, a, b)
        return None

    def _sum(self, operation: op.Operation, a: Symbol, b: Symbol) -> _Line | None:
        """Once one side has the parameter whole, the other stays as its author wrote it, L2 penalty and all."""
        join = self._add if operation is op.ADD else self._subtract
        left = self._line(a)
        right = None if left and left.factor == 1.0 else self._line(b)
        if operation is op.ADD and right and right.factor == 1.0:
            left = None
        if not (left or right):
            return None
        return _Line(*map(join, left or _Line(0.0, a), right or _Line(0.0, b)))

    def _scaled(self, operation: op.Operation, value: Symbol, scale: Number) -> _Line | None:
        if self._builder.level(scale).is_tensor and not (operation is op.MUL and self._above_one(scale) is not None):
            return None
        if not (line := self._line(value)):
            return None
        scale = self._plain(scale)
        return _Line(*(self._combine(operation, term, scale) for term in line))

    def _between(self, a: Symbol, b: Symbol, weight: Symbol) -> _Line | None:
        start, end = self._line(a), self._line(b)
        if start and end and (start.factor == end.factor or not self._builder.level(weight).is_tensor):
            factor = (
                start.factor if start.factor == end.factor else self._apply(op.LERP, start.factor, end.factor, weight)
            )
            return _Line(factor, self._apply(op.LERP, start.rest, end.rest, weight))
        if start:
            return _Line(start.factor, self._add(start.rest, self._times(weight, self._subtract(b, a))))
        share = self._subtract(1.0, weight)
        return end and _Line(end.factor, self._add(end.rest, self._times(share, self._subtract(a, b))))

    def _choice(self, condition: Symbol, a: Symbol, b: Symbol) -> _Line | None:
        sides, has_line = [], False
        for side, holds in ((a, True), (b, False)):
            with self._builder.assuming(condition, holds):  # a side's shape may hang on it
                has_line |= self._line(side) is not None
                sides.append(self.change(side))
        return _Line(1.0, self._builder.select(condition, *sides)) if has_line else None

    def _above_one(self, value: Number) -> Number | None:
        """The `x` of `1 + x`, or the `-x` of `1 - x`."""
        statement = self._builder.statements[value] if isinstance(value, Symbol) else None
        if statement and statement.op in (op.ADD, op.SUB) and self._plain(statement.args[0]) == 1.0:
            return self._combine(statement.op, 0.0, statement.args[1])
        return None

    def _less_one(self, factor: Number) -> Number:
        excess = self._above_one(factor)
        return self._subtract(factor, 1.0) if excess is None else excess

    def _without_zeros(self, value: Number) -> Number:
        """`1 - lr * 0.0` as 1, so that a change with no decay in it does not load the parameter."""
        statement = self._builder.statements[value] if isinstance(value, Symbol) else None
        if statement and statement.op is op.CONSTANT:
            return float(statement.detail)
        if statement and statement.op in (op.ADD, op.SUB, op.MUL, op.DIV) and not statement.level.is_tensor:
            return self._combine(statement.op, *map(self._plain, statement.args))
        return value

    def _combine(self, operation: op.Operation, a: Number, b: Number) -> Number:
        is_sum = operation in (op.ADD, op.SUB)
        if not is_sum and (a == 0.0 or (b == 0.0 and operation is op.MUL)):
            return 0.0
        if b == (0.0 if is_sum else 1.0):
            return a
        if a == (0.0 if is_sum else 1.0) and operation is not op.DIV:
            return self._apply(op.NEG, b) if operation is op.SUB else b
        return self._apply(operation, a, b)

    def _apply(self, operation: op.Operation, *operands: Number) -> Number:
        return self._builder.apply(operation, *operands)

    def _add(self, a: Number, b: Number) -> Number:
        negated = self._builder.statements[b] if isinstance(b, Symbol) else None
        if negated and negated.op is op.NEG and a != 0.0:
            return self._subtract(a, negated.args[0])
        return self._combine(op.ADD, a, b)

    def _subtract(self, a: Number, b: Number) -> Number:
        return self._combine(op.SUB, a, b)

    def _times(self, a: Number, b: Number) -> Number:
        return self._combine(op.MUL, a, b)
