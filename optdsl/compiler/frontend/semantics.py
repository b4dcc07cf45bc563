"""What values mean: as numbers, as conditions, as tuples, and when two branches meet."""

from collections.abc import Callable
from typing import Any, get_args

from sympy import Symbol

from optdsl.compiler import levels, limits
from optdsl.compiler import operations as op
from optdsl.compiler.diagnostics import AlreadyReportedError, FaultError, LimitError
from optdsl.compiler.frontend.builder import Builder, Condition, Number
from optdsl.compiler.frontend.values import POISON, Choice, Clash, Setting, ShapeOf, Unassigned, Value, describe
from optdsl.compiler.problems import Problem
from optdsl.interface import Question, ValueKind

# Powers that become products and square roots, which every back end computes to the same bits.
_EXACT_POWERS = (0.5, 1.0, 2.0, 3.0, 4.0)


class Semantics:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._evaluations = 0

    def spend(self) -> None:
        self._evaluations += 1
        if self._evaluations > limits.EVALUATIONS:
            what, advice = "the size after inlining and unrolling", "call helpers less often, or unroll less"
            raise LimitError(Problem.TOO_LARGE, what=what, limit=f"{limits.EVALUATIONS:,} expressions", advice=advice)

    def each(self, value: Value, function: Callable[[Value], Value]) -> Any:
        """Apply `function` to whatever `value` may be, each in its own branch, and join the results."""
        self.spend()
        if value is POISON:
            raise AlreadyReportedError
        if isinstance(value, Unassigned):
            raise FaultError(Problem.UNASSIGNED, name=value.name)
        if isinstance(value, Clash):
            raise value.error()
        if not isinstance(value, Choice):
            return function(value)
        return self.branch(
            value.condition, lambda: self.each(value.if_true, function), lambda: self.each(value.if_false, function)
        )

    def branch(
        self,
        condition: Condition,
        if_true: Callable[[], Value],
        if_false: Callable[[], Value],
        *,
        may_clash: bool = False,
    ) -> Value:
        condition = self.builder.decide(condition)
        if isinstance(condition, bool):
            return if_true() if condition else if_false()
        with self.builder.assuming(condition):
            a = if_true()
        with self.builder.assuming(condition, False):
            b = if_false()
        return self.merge(condition, a, b, may_clash=may_clash)

    def merge(self, condition: Condition, a: Value, b: Value, *, may_clash: bool = False) -> Value:
        """With `may_clash`, sides whose shapes do not fit give a `Clash`, for a result that may never be read."""
        self.spend()
        if isinstance(condition, bool) or a is b:
            return a if condition is True else b
        if a is POISON or b is POISON:
            return POISON
        if isinstance(a, Clash) or isinstance(b, Clash):
            return a if isinstance(a, Clash) else b
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return tuple(self.merge(condition, x, y, may_clash=may_clash) for x, y in zip(a, b, strict=True))
        try:
            if self.builder.is_condition(a) and self.builder.is_condition(b):
                return self.builder.select_condition(condition, a, b)
            if self._is_numeric(a) and self._is_numeric(b):
                return self.builder.select(condition, self.number(a), self.number(b))
        except FaultError as fault:
            if not may_clash or isinstance(fault, LimitError):
                raise
            return Clash(fault, self.builder.span)
        return Choice(condition, a, b, self.builder.helper, self.builder.origin)

    def _is_numeric(self, value: Value) -> bool:
        if isinstance(value, Setting):
            return not value.path and value.hyperparameter.kinds == ("number",)
        return isinstance(value, Symbol | float | bool)

    def ask(self, setting: Setting, asks: Any, argument: str = "") -> Symbol:
        question = Question(setting.hyperparameter.name, setting.path, asks, argument)
        is_condition = asks not in ("number", "length")
        symbol = self.builder.emit(op.QUESTION, (), levels.PER_GROUP, question, is_condition=is_condition)
        if asks == "number" and setting.path and setting.name:
            self.builder.name(symbol, setting.name, 0)
        return symbol

    def _is_known(self, condition: Condition) -> bool:
        return self.builder.decide(condition) is True or self.builder.is_required(condition)

    def is_kind(self, value: Value, kind: ValueKind) -> Condition:
        def test(value: Value) -> Condition:
            if isinstance(value, Setting):
                kinds = value.hyperparameter.kinds
                if not value.path and (kind not in kinds or len(kinds) == 1):
                    return kind in kinds
                for other in get_args(ValueKind):
                    if self._is_known(self.ask(value, "is", other)):
                        return other == kind
                return self.builder.decide(self.ask(value, "is", kind))
            if isinstance(value, Symbol | float | bool):
                return kind == ("bool" if self.builder.is_condition(value) else "number")
            return kind == {type(None): "none", str: "string", tuple: "tuple"}.get(type(value))

        return self.each(value, test)

    def number(self, value: Value) -> Number:
        def convert(value: Value) -> Number:
            if isinstance(value, Setting):
                self._require_kind(value, "number")
                return self.ask(value, "number")
            if isinstance(value, Symbol | float | bool):
                return self.builder.apply(op.INDICATOR, value) if self.builder.is_condition(value) else value
            advice = "test it with `is None` first" if value is None else "arithmetic needs numbers or tensors"
            raise FaultError(Problem.WRONG_KIND, expected="a number", found=describe(value), advice=advice)

        number = self.each(value, convert)
        made = self.builder.statements[number] if isinstance(number, Symbol) else None
        if isinstance(value, Choice) and made and made.op is op.SELECT and not (made.name or made.hint):
            self.builder.annotate(number, hint=value.name, helper=value.helper, origin=value.origin)
        return number

    def _require_kind(self, setting: Setting, kind: ValueKind) -> None:
        holds = self.is_kind(setting, kind)
        if kind == "number" and holds is not True and not setting.path:  # a bool counts as 0 or 1
            holds = self.builder.either(holds, self.is_kind(setting, "bool"))
        if holds is False and not self.builder.assumed:
            advice = f"change its default or its annotation so that it can be a {kind}"
            raise FaultError(Problem.WRONG_KIND, expected=f"a {kind}", found=describe(setting), advice=advice)
        self.builder.require(holds, f"{setting} must be a {kind}")

    def truth(self, value: Value) -> Condition:
        def convert(value: Value) -> Condition:
            if self.builder.is_condition(value):
                return self.builder.decide(value)
            if self._is_numeric(value):
                return self.builder.decide(self.builder.apply(op.NE, self.number(value), 0.0))
            if isinstance(value, Setting):
                return self.builder.decide(self.ask(value, "truth"))
            if value is None or isinstance(value, str | tuple):
                return bool(value)
            advice = "compare it, or call it"
            raise FaultError(Problem.WRONG_KIND, expected="a condition", found=describe(value), advice=advice)

        return self.each(value, convert)

    def equals(self, left: Value, right: Value) -> Condition:
        return self.each(left, lambda a: self.each(right, lambda b: self._equals(a, b)))

    def _equals(self, a: Value, b: Value) -> Condition:
        if isinstance(a, ShapeOf) or isinstance(b, ShapeOf):
            raise FaultError(Problem.UNSUPPORTED, what="comparing a whole shape", advice="compare `.shape[i]`")
        if a is None or b is None:
            return self.is_kind(b if a is None else a, "none")
        if isinstance(b, str | tuple) and not isinstance(a, str | tuple):
            a, b = b, a
        if isinstance(a, str):
            return self.ask(b, "equals", a) if isinstance(b, Setting) else a == b
        if isinstance(a, tuple):
            if isinstance(b, Setting):
                same = self.builder.apply(op.EQ, self.ask(b, "length"), float(len(a)))
                b = tuple(Setting(b.hyperparameter, (*b.path, index)) for index in range(len(a)))
            elif not (same := isinstance(b, tuple) and len(a) == len(b)):
                return False
            for x, y in zip(a, b, strict=True):
                same = self.builder.both(same, self.equals(x, y))
            return same
        if all(
            isinstance(x, Setting) and {"string", "tuple"} & set(x.hyperparameter.kinds) and not x.path for x in (a, b)
        ):
            advice = "compare each with a constant, or compare their items"
            raise FaultError(Problem.UNSUPPORTED, what="comparing two strings or tuples that both vary", advice=advice)
        # What is not a number answers NaN, and so equals nothing.
        x, y = (self.ask(v, "number") if isinstance(v, Setting) else self.number(v) for v in (a, b))
        return self.builder.apply(op.EQ, x, y)

    def length(self, value: Value) -> Number:
        def measure(value: Value) -> Number:
            if isinstance(value, Setting):
                self._require_kind(value, "tuple")
                return self.ask(value, "length")
            if not isinstance(value, ShapeOf):
                return float(len(self._tuple(value)))
            apply, left_out = self.builder.apply, float(value.front + value.back)
            return apply(op.MAXIMUM, apply(op.SUB, value.rank, left_out), 0.0) if left_out else value.rank

        return self.each(value, measure)

    def item(self, value: Value, index: int) -> Value:
        def pick(value: Value) -> Value:
            if isinstance(value, ShapeOf):
                if value.front or value.back:
                    self.require_axes(value, max(index + 1, -index))
                return value.size(index + value.front if index >= 0 else index - value.back)
            if isinstance(value, Setting):
                needed, length = max(index + 1, -index), self.length(value)
                exact = (self.builder.apply(op.EQ, length, float(needed + more)) for more in range(3))
                if not any(map(self._is_known, exact)):
                    enough = self.builder.apply(op.GE, length, float(needed))
                    self.builder.require(enough, f"{value} must have at least {needed} item{'s' * (needed > 1)}")
                return Setting(value.hyperparameter, (*value.path, index))
            if not -len(self._tuple(value)) <= index < len(value):
                raise FaultError(Problem.INDEX, reason=f"there is no item {index} in a tuple of {len(value)}")
            return value[index]

        return self.each(value, pick)

    def require_axes(self, shape: ShapeOf, count: int) -> None:
        """Demand that a shape has at least `count` items."""
        rank = count + shape.front + shape.back
        enough = self.builder.apply(op.GE, shape.rank, float(rank))
        self.builder.require(enough, f"the parameter must have at least {rank} dimension{'s' * (rank != 1)}")

    def unpack(self, value: Value, count: int) -> tuple[Value, ...]:
        def split(value: Value) -> tuple[Value, ...]:
            if isinstance(value, Setting):
                exact = self.builder.apply(op.EQ, self.length(value), float(count))
                self.builder.require(exact, f"{value} must have {count} items")
                return tuple(Setting(value.hyperparameter, (*value.path, index)) for index in range(count))
            if isinstance(length := self.length(value), Symbol):  # of a shape
                rank = count + value.front + value.back
                exact = self.builder.apply(op.EQ, value.rank, float(rank))
                self.builder.require(exact, f"the parameter must have {rank} dimension{'s' * (rank != 1)}")
            elif length != count:
                raise FaultError(Problem.UNPACKING, found=int(length), expected=count)
            return tuple(self.item(value, index) for index in range(count))

        return tuple(self.each(value, split))

    def _tuple(self, value: Value) -> tuple[Value, ...]:
        if isinstance(value, tuple):
            return value
        advice = "only tuples and shapes have items; a rule sees all elements of a tensor at once"
        raise FaultError(Problem.WRONG_KIND, expected="a tuple", found=describe(value), advice=advice)

    def whole_constant(self, value: Value) -> int | None:
        if value is POISON:
            raise AlreadyReportedError
        return int(value) if isinstance(value, float) and value.is_integer() else None

    def power(self, base: Number, exponent: Number) -> Number:
        apply = self.builder.apply
        is_exact = isinstance(exponent, float) and abs(exponent) in _EXACT_POWERS and isinstance(base, Symbol)
        if not is_exact:
            return apply(op.POW, base, exponent)
        result = apply(op.SQRT, base) if abs(exponent) == 0.5 else base
        for _ in range(int(abs(exponent)) - 1):
            result = apply(op.MUL, result, base)
        return result if exponent > 0 else apply(op.DIV, 1.0, result)
