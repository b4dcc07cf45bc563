"""Runs a function's statements: both sides of a branch, joined afterwards, and loops unrolled or kept."""

import ast
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from sympy import Symbol

from optdsl.compiler import limits
from optdsl.compiler.diagnostics import FaultError, LimitError, Span
from optdsl.compiler.frontend import habits, sequences
from optdsl.compiler.frontend.builder import Condition
from optdsl.compiler.frontend.calls import Calls
from optdsl.compiler.frontend.context import Context, Frame
from optdsl.compiler.frontend.definitions import calls_of
from optdsl.compiler.frontend.expressions import Expressions
from optdsl.compiler.frontend.loops import counted_loop
from optdsl.compiler.frontend.values import POISON, Choice, Count, Setting, ShapeOf, Unassigned, Value, describe
from optdsl.compiler.problems import Problem


@dataclass(frozen=True)
class Outcome:
    """When a block has returned, and what."""

    when: Condition = False
    value: Value = None


def run_body(context: Context, frame: Frame, body: list[ast.stmt]) -> Value:
    """What a helper returns, or the last values of what a rule stores."""
    statements = _Statements(context, frame)
    outcome = statements.block(body)
    return context.semantics.merge(outcome.when, outcome.value, statements.result(None), may_clash=True)


CALLS = Calls(run_body)


class _Statements:
    def __init__(self, context: Context, frame: Frame) -> None:
        self._context = context
        self._frame = frame
        self._builder = context.builder
        self._semantics = context.semantics
        self._expressions = Expressions(context, frame, CALLS)
        self._evaluate = self._expressions.evaluate

    def result(self, value: Value) -> Value:
        if self._frame.stored is None:
            return value
        for name in self._frame.stored:
            self._context.read.update(self._frame.origins.get(name, ()))
        return tuple(self._frame.variables[name] for name in self._frame.stored)

    def block(self, body: list[ast.stmt], outcome: Outcome | None = None) -> Outcome:
        outcome = outcome or Outcome()
        with ExitStack() as not_returned:
            not_returned.enter_context(self._builder.assuming(outcome.when, False))
            for node in body:
                if outcome.when is True:
                    break
                self._count_as_read(node)  # also by a side that a constant rules out
                with self._at(node):
                    later = self._context.attempt(self._frame, node, partial(self._statement, node), None)
                if later is not None and later.when is not False:
                    value = self._semantics.merge(outcome.when, outcome.value, later.value, may_clash=True)
                    outcome = Outcome(self._builder.either(outcome.when, later.when), value)
                    not_returned.enter_context(self._builder.assuming(later.when, False))
        return outcome

    @contextmanager
    def _at(self, node: ast.stmt) -> Iterator[None]:
        outer = self._builder.origin
        if self._frame.stored is not None:
            self._builder.origin = self._frame.scope.source.origin(node)
        try:
            yield
        finally:
            self._builder.origin = outer

    def _statement(self, node: ast.stmt) -> Outcome | None:
        match node:
            case ast.Assign():
                value = self._evaluate(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.AnnAssign():
                if node.value:
                    self._assign(node.target, self._evaluate(node.value))
            case ast.AugAssign():
                operands = self._evaluate(node.target), self._evaluate(node.value)
                update = partial(self._expressions.binary, node.op, *operands)
                self._assign(node.target, self._context.attempt(self._frame, node, update, POISON))
            case ast.If():
                return self._if(node)
            case ast.For():
                return self._for(node)
            case ast.Return():
                is_bare = node.value is None or (isinstance(node.value, ast.Constant) and node.value.value is None)
                if not is_bare and self._frame.stored is not None:
                    raise FaultError(Problem.RETURN_VALUE)
                return Outcome(True, self.result(self._evaluate(node.value) if node.value else None))
            case ast.Assert():
                self._assert(node)
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr():
                if self._evaluate(node.value) not in (None, POISON):
                    raise FaultError(Problem.UNUSED_RESULT)
            case _:
                self._poison(node)
                raise habits.unsupported(node)
        return None

    def _poison(self, node: ast.AST) -> None:
        """Give the names that faulty code assigns a value, so that their uses are not reported too."""
        for name in _assigned_names(node):
            self._frame.variables[name] = POISON

    def _changed_names(self, node: ast.AST) -> list[str]:
        """Those that it assigns, and those that hold the state of the bases that it calls."""
        bases = self._frame.body.bases().values() if self._frame.body else ()
        return [*_assigned_names(node), *(n for base in bases if calls_of(base.argument, node) for n in base.assigns)]

    def _outer_name(self, variable: str) -> str:
        """What the whole rule calls a variable of one of its parts."""
        if not (body := self._frame.body):
            return variable
        return body.prefix + next((name for name, held in body.part.variables.items() if held == variable), variable)

    def _origin(self, target: ast.Name) -> tuple[str, Span]:
        return target.id, self._frame.scope.source.span(target)

    def _count_as_read(self, node: ast.AST) -> None:
        for name in _names(node, ast.Load):
            self._context.read.update(self._frame.origins.get(name.id, ()))

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            depth = len(self._context.calls)
            if isinstance(value, Setting):
                value = replace(value, name=value.name or target.id)
            elif isinstance(value, Choice) and not value.name:
                value = replace(value, name=target.id)
            elif isinstance(value, Symbol) and self._builder.statements[value].args:
                self._builder.name(value, self._outer_name(target.id), depth)
            origin = self._origin(target)
            self._context.assigned[origin] = depth > 0
            self._frame.origins[target.id] = frozenset([origin])
            self._frame.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self._poison(target)
            for item, part in zip(target.elts, self._unpack(target.elts, value), strict=True):
                self._assign(item.value if isinstance(item, ast.Starred) else item, part)
        elif isinstance(target, ast.Starred):
            raise habits.unsupported(target)
        elif self._evaluate(target) is not POISON:
            raise FaultError(Problem.UNSUPPORTED, what="assigning to a part of a value", advice="assign to a name")

    def _unpack(self, targets: list[ast.expr], value: Value) -> tuple[Value, ...]:
        stars = [position for position, target in enumerate(targets) if isinstance(target, ast.Starred)]
        if len(stars) > 1:
            raise FaultError(Problem.SYNTAX, reason="an assignment has more than one starred name")
        if stars:
            return sequences.unpack_around(self._semantics, value, stars[0], len(targets) - stars[0] - 1)
        return self._semantics.unpack(value, len(targets))

    def _if(self, node: ast.If) -> Outcome:
        frame, test = self._frame, self._evaluate(node.test)
        condition: Value = POISON
        condition = self._context.attempt(frame, node.test, partial(self._semantics.truth, test), condition)
        if isinstance(condition, bool):
            return self.block(node.body if condition else node.orelse)
        before, sides = (frame.variables, frame.origins), []
        for body, holds in ((node.body, True), (node.orelse, False)):
            frame.variables, frame.origins = dict(before[0]), dict(before[1])
            with self._builder.assuming(condition, holds):
                sides.append((self.block(body), frame.variables, frame.origins))
        (a, a_variables, a_origins), (b, b_variables, b_origins) = sides
        if condition is POISON:
            self._poison(node)
            return Outcome(True, POISON) if a.when is not False or b.when is not False else Outcome()
        if b.when is True:
            frame.variables, frame.origins = a_variables, a_origins
        elif a.when is not True:
            for name in self._changed_names(node):
                values = a_variables.get(name, Unassigned(name)), b_variables.get(name, Unassigned(name))
                merge = partial(self._semantics.merge, condition, *values, may_clash=True)
                value = frame.variables[name] = self._context.attempt(frame, node.test, merge, POISON)
                frame.origins[name] = a_origins.get(name, frozenset()) | b_origins.get(name, frozenset())
                if isinstance(value, Symbol) and value not in values:
                    self._builder.name(value, self._outer_name(name), len(self._context.calls))
                elif isinstance(value, Choice):
                    frame.variables[name] = replace(value, name=name)
        when = self._builder.select_condition(condition, a.when, b.when)
        if a.when is False or b.when is False:
            return Outcome(when, b.value if a.when is False else a.value)
        return Outcome(when, self._semantics.merge(condition, a.value, b.value, may_clash=True))

    def _for(self, node: ast.For) -> Outcome:
        items: Count | tuple[Value, ...] = (POISON,)
        items = self._context.attempt(self._frame, node.iter, partial(self._turns, node), items)
        self._context.read.update(map(self._origin, _names(node.target, ast.Store)))  # an index may go unused
        if isinstance(items, Count):
            origins = dict(self._frame.origins)
            for inner in ast.walk(node):  # an index is not carried from turn to turn
                for name in _assigned_names(inner.target) if isinstance(inner, ast.For) else ():
                    self._frame.variables[name] = Unassigned(name)

            def turn(index: Value) -> None:
                self._assign(node.target, index)
                if self.block(node.body).when is not False:
                    raise FaultError(Problem.NOT_IN_LOOP, what="`return`")

            counted_loop(self._context, self._frame, items, self._changed_names(node), turn)
            self._count_as_read(node)  # by the next turn
            for name, before in origins.items():  # there may be no turn
                self._frame.origins[name] |= before
            return self.block(node.orelse)
        outcome = Outcome()
        for item in items:
            self._assign(node.target, item)
            outcome = self.block(node.body, outcome)
        return self.block(node.orelse, outcome)

    def _turns(self, node: ast.For) -> Count | tuple[Value, ...]:
        items = self._evaluate(node.iter)
        if isinstance(items, Count) and isinstance(items.start, float) and isinstance(items.stop, float):
            turns = range(int(items.start), int(items.stop), items.step)
            if turns[limits.UNROLLING :]:
                what, advice = "the number of turns to unroll", "make the bound a hyperparameter"
                raise LimitError(Problem.TOO_LARGE, what=what, limit=limits.UNROLLING, advice=advice)
            return tuple(map(float, turns))
        if isinstance(items, Count | tuple):
            return items
        if isinstance(items, ShapeOf):
            return sequences.all_items(self._semantics, items)
        if items is POISON:
            return (POISON,)
        advice = "a rule sees one whole parameter; unpack a hyperparameter into names to loop over its items"
        raise FaultError(Problem.WRONG_KIND, expected="`range(...)` or a tuple", found=describe(items), advice=advice)

    def _assert(self, node: ast.Assert) -> None:
        # One check for each part of an `and`, so that an error quotes only the values at fault.
        test, message = node.test, node.msg.value if isinstance(node.msg, ast.Constant) else None
        for part in test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else (test,):
            condition = self._semantics.truth(self._evaluate(part))
            if not (level := self._builder.level(condition)).is_host:
                if self._context.open_bases:  # its modifier computes that value in each step
                    continue
                raise FaultError(Problem.ASSERTION_LEVEL, what=level.describe())
            text = message if isinstance(message, str) else f"{ast.unparse(part)} must hold"
            self._builder.require(condition, text, is_assertion=True)


@lru_cache(maxsize=1024)  # helpers and the bodies of loops are read many times
def _names(node: ast.AST, use: type[ast.expr_context]) -> tuple[ast.Name, ...]:
    return tuple(n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use))


def _assigned_names(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(name.id for name in _names(node, ast.Store)))
