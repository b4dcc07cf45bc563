"""Bounds on every value of a method, from its assertions and from the branches that lead to the value."""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.operations import Kind
from optdsl.compiler.proofs.formulas import EARLIER_STEPS, factored, formula
from optdsl.compiler.proofs.intervals import ANYTHING, NONNEGATIVE, Interval, bound
from optdsl.compiler.rule import Method, Rule, Statement

# The conditions that hold wherever a value is used, innermost last.
Route = tuple[tuple[Symbol, bool], ...]
Facts = dict[Symbol, Interval]

# These keep the time linear. Past them less is proved, and nothing false.
_ROUTE_LENGTH = 8
_ROUTES = 200
_NARROWING_STEPS = 400
_FACTORISATIONS = 40

_FACTS = {"min": -NONNEGATIVE}
_TRUE, _FALSE = Interval(1.0, 1.0), Interval(0.0, 0.0)


class Ranges:
    """`given` bounds the method's inputs: state by its name, a hyperparameter by its Question."""

    def __init__(self, method: Method, given: Mapping[Any, Interval]) -> None:
        self._method = method
        self._given = given
        self._bounds: Facts = {}
        self._asserted: Facts = {}
        self._alternatives = [c.condition for c in method.checks if method[c.condition].op is op.EITHER]
        self._facts: dict[Route, Facts] = {(): {}}
        self._factorisations = 0

        for statement in method.ancestors(*(check.condition for check in method.checks)):
            self._bounds[statement.symbol] = self._evaluate(statement, ())
        for check in method.checks * 2:  # twice, so that `a <= b` learns from a later `b < 1`
            self._assume(check.condition, True, self._asserted)
        self.routes = _routes(method)
        for statement in method.statements:
            if statement.symbol in self.routes:
                self._bounds[statement.symbol] = self._refined(statement, self.routes[statement.symbol])

    def of(self, symbol: Symbol, route: Route = ()) -> Interval:
        if route not in self._facts and len(self._facts) < _ROUTES:
            facts = self._facts[route] = {}
            for condition, holds in route:
                self._assume(condition, holds, facts)
            for condition in self._alternatives[:_NARROWING_STEPS]:
                self._assume(condition, True, facts)
        return self._known(symbol, self._facts.get(route, {}))

    def hyperparameters(self) -> dict[Any, Interval]:
        """What the assertions say of each question, in every branch."""
        questions = (s for s in self._method.statements if s.op is op.QUESTION)
        return {s.detail: self.asserted(s.symbol) for s in questions}

    def asserted(self, symbol: Symbol) -> Interval:
        return self._asserted.get(symbol, ANYTHING)

    def _known(self, symbol: Symbol, facts: Facts) -> Interval:
        known = self._bounds.get(symbol, ANYTHING)
        if (statement := self._method[symbol]).op is op.CONSTANT:
            return Interval.around(float(statement.detail))
        for source in (self._asserted, facts):
            if symbol in source:
                known &= source[symbol]
        return known

    def _refined(self, statement: Statement, route: Route) -> Interval:
        result = self._evaluate(statement, route)
        is_open = result.low < 0 < result.high and not statement.level.is_tensor
        if is_open and statement.op in (op.ADD, op.SUB) and self._factorisations < _FACTORISATIONS:
            self._factorisations += 1
            expr = factored(self._method, statement)
            symbols = {s: NONNEGATIVE if s == EARLIER_STEPS else self.of(s, route) for s in expr.free_symbols}
            result &= bound(expr, symbols)
        return result

    def _evaluate(self, statement: Statement, route: Route) -> Interval:
        operation = statement.op
        if statement.is_condition and operation is not op.CONSTANT:
            return _FALSE | _TRUE
        if operation.kind is Kind.INPUT:
            return self._input(statement)
        if operation is op.SELECT:
            condition, a, b = statement.args
            return self.of(a, _within(route, condition, True)) | self.of(b, _within(route, condition, False))
        if operation in (op.UNIFORM, op.UNIFORM_NUMBER, op.UNIFORM_MATRIX, op.EYE):
            return Interval(0.0, 1.0)
        if operation.kind is Kind.ELEMENTWISE:
            expr, operands = formula(statement)
            return bound(expr, {symbol: self.of(operand, route) for symbol, operand in operands.items()})
        if operation is op.DIAGONAL and _has_nonnegative_diagonal(self._method, self._method[statement.args[0]]):
            return NONNEGATIVE
        if operation in (op.AMAX, op.TRANSPOSE, op.EXPAND, op.TAKE_ALONG_DIM, op.DIAGONAL):
            return self.of(statement.args[0])
        if operation in (op.TRIU, op.DIAG_EMBED):
            return self.of(statement.args[0]) | _FALSE
        if operation is op.SCATTER:
            return self.of(statement.args[0]) | self.of(statement.args[2])
        if operation is op.PART and is_basis(self._method, statement):
            return Interval(-1.0, 1.0)
        if operation is op.PART:  # rounding can make a Gram matrix's eigenvalues negative, but never a singular value
            return NONNEGATIVE if self._method[statement.args[0]].op is op.SVD else ANYTHING
        if operation in (op.SUM, op.TOTAL):
            return self.of(statement.args[0]) * NONNEGATIVE
        if operation is op.MATMUL:
            return self.of(statement.args[0]) * self.of(statement.args[1]) * NONNEGATIVE
        return NONNEGATIVE if operation in (op.LOOP_INDEX, *op.ORDERS) else ANYTHING

    def _input(self, statement: Statement) -> Interval:
        if statement.op is op.CONSTANT:
            return Interval.around(float(statement.detail))
        if statement.op is op.STEP:
            return Interval(1.0) if self._method.name == "step" else NONNEGATIVE
        if statement.op is op.FACT:
            return _FACTS.get(statement.detail.name, NONNEGATIVE)
        return self._given.get(statement.detail.name if statement.op is op.STATE else statement.detail, ANYTHING)

    def _assume(self, condition: Symbol, holds: bool, facts: Facts) -> None:
        """Add to `facts` what follows from the condition's value."""
        pending = [(condition, _TRUE if holds else _FALSE)]
        for _ in range(_NARROWING_STEPS):
            if not pending:
                break
            symbol, interval = pending.pop()
            statement, known = self._method[symbol], self._known(symbol, facts)
            facts[symbol] = known & interval
            if statement.op.kind is Kind.ELEMENTWISE and (statement.is_condition or facts[symbol] != known):
                pending.extend(self._consequences(statement, facts))

    def _consequences(self, statement: Statement, facts: Facts) -> Iterable[tuple[Symbol, Interval]]:
        expr, operands = formula(statement)
        known = {symbol: self._known(operand, facts) for symbol, operand in operands.items()}
        value = facts[statement.symbol]
        if expr.func is sympy.Not:
            yield statement.args[0], _FALSE if value == _TRUE else _TRUE
        elif expr.func in (sympy.And, sympy.Or):
            opposite = _FALSE if value == _TRUE else _TRUE
            undecided = [operands[part] for part in expr.args if known[part] != opposite]
            if (expr.func is sympy.And) == (value == _TRUE) or len(undecided) == 1:
                yield from ((part, value) for part in undecided)
        elif expr.is_Relational and set(expr.args) == set(operands):
            relation = expr if value == _TRUE else expr.negated
            if relation.func is sympy.Eq:
                yield from ((operands[a], known[b]) for a, b in (relation.args, relation.args[::-1]))
            elif relation.func is not sympy.Ne:
                yield operands[relation.lts], Interval(high=known[relation.gts].high)
                yield operands[relation.gts], Interval(low=known[relation.lts].low)
        elif expr.is_Add:
            for term in expr.args:
                sign, symbol = term.as_coeff_Mul()
                if symbol in operands and abs(sign) == 1 and not (expr - term).has(symbol):
                    rest = value + -bound(expr - term, known)
                    yield operands[symbol], rest if sign > 0 else -rest


def is_basis(method: Method, part: Statement) -> bool:
    """Whether this result of a decomposition has orthonormal rows or columns."""
    return (method[part.args[0]].op, part.detail) in ((op.EIGH, 1), (op.QR, 0), (op.SVD, 0), (op.SVD, 2))


def _has_nonnegative_diagonal(method: Method, matrix: Statement) -> bool:
    """Whether this is a Gram matrix or a Cholesky factor."""
    if matrix.op is op.MATMUL:
        return method.are_transposes(*matrix.args)
    return matrix.op is op.PART and method[matrix.args[0]].op is op.CHOLESKY


def _within(route: Route, condition: Symbol, holds: bool) -> Route:
    return (*route, (condition, holds))[-_ROUTE_LENGTH:]


def _routes(method: Method) -> dict[Symbol, Route]:
    """For each value that a result needs, the conditions that all of its uses are under."""
    routes: dict[Symbol, Route] = dict.fromkeys(method.results.values(), ())
    for statement in reversed(method.statements):
        if statement.symbol not in routes:
            continue
        route = routes[statement.symbol]
        if statement.op.kind is Kind.REDUCTION:  # it reads other elements than the one that was tested
            route = tuple(test for test in route if not method[test[0]].level.is_tensor)
        elif statement.op.kind is not Kind.ELEMENTWISE:
            route = ()
        uses = [(arg, route) for arg in statement.args]
        if statement.op is op.SELECT:
            condition, a, b = statement.args
            uses[1:] = [(a, _within(route, condition, True)), (b, _within(route, condition, False))]
        for arg, use in uses:
            routes[arg] = tuple(test for test in routes.get(arg, use) if test in use)
    return routes


def prove_ranges(rule: Rule) -> tuple[set[str], list[Ranges]]:
    """The state that is never negative, by induction from zero over all methods, and each method's bounds."""
    nonnegative = {state.name for state in rule.states}
    while True:
        given: dict[Any, Interval] = dict.fromkeys(nonnegative, NONNEGATIVE)
        step = Ranges(rule.step, given)
        ranges = [step, *(Ranges(method, given | step.hyperparameters()) for method in rule.methods[1:])]
        refuted = {
            name
            for method, bounds in zip(rule.methods, ranges, strict=True)
            for name, result in method.results.items()
            if name in nonnegative and bounds.of(result).low < 0
        }
        if not refuted:
            return nonnegative, ranges
        nonnegative -= refuted
