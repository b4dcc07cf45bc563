"""Chooses the conditions that pick a variant, and works out in which variants each value is needed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from sympy import Symbol

from optdsl.compiler import limits
from optdsl.compiler import operations as op
from optdsl.compiler.diagnostics import SpecError, diagnose
from optdsl.compiler.guards import NEVER, Guard, Guards
from optdsl.compiler.operations import Kind
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Method, Statement

# Each trial reads the whole method, so this keeps the time linear. Further conditions are decided at run time.
_CANDIDATES = 64


@dataclass(frozen=True)
class Variants:
    method: Method
    flags: tuple[Symbol, ...]

    @cached_property
    def guards(self) -> Guards:
        return Guards(len(self.flags))

    @cached_property
    def _where_set(self) -> dict[Symbol, Guard]:
        return dict(zip(self.flags, self.guards.where_set, strict=True))

    def is_static(self, statement: Statement) -> bool:
        """Whether this is a choice that the variant makes."""
        return statement.op is op.SELECT and statement.args[0] in self._where_set

    def operands(self, statement: Statement, guard: Guard) -> list[tuple[Symbol, Guard]]:
        """Each operand, and the part of `guard` in which it is evaluated."""
        if not self.is_static(statement):
            return [(arg, guard) for arg in statement.args]
        flag, if_true, if_false = statement.args
        return [(if_true, guard & self._where_set[flag]), (if_false, guard & ~self._where_set[flag])]

    def needed(
        self, roots: Iterable[tuple[Symbol, Guard]], is_given: Callable[[Statement], bool] = lambda _: False
    ) -> dict[Symbol, Guard]:
        """What computing `roots` takes, in order, going no further back than the statements that are given."""
        needs: dict[Symbol, Guard] = {}
        for symbol, guard in roots:
            needs[symbol] = needs.get(symbol, NEVER) | guard
        for statement in reversed(self.method.statements):
            if (guard := needs.get(statement.symbol, NEVER)) and not is_given(statement):
                for arg, part in self.operands(statement, guard):
                    needs[arg] = needs.get(arg, NEVER) | part
        return {s.symbol: needs[s.symbol] for s in self.method.statements if needs.get(s.symbol)}

    @cached_property
    def stored(self) -> Mapping[str, Guard]:
        """Where the parameter and each state may end up changed."""
        results, always = self.method.results, self.guards.always
        return {name: self._differs([old]).get(results[name], always) for name, old in self.method.inputs.items()}

    def _differs(self, originals: Iterable[Symbol]) -> dict[Symbol, Guard]:
        """Where each choice may be something other than one of `originals`."""
        differs = dict.fromkeys(originals, NEVER)
        for statement in self.method.statements:
            if self.is_static(statement):
                (a, in_a), (b, in_b) = self.operands(statement, self.guards.always)
                differs[statement.symbol] = differs.get(a, in_a) & in_a | differs.get(b, in_b) & in_b
            elif statement.op is op.SELECT:
                a_differs, b_differs = (differs.get(arg, self.guards.always) for arg in statement.args[1:])
                differs[statement.symbol] = a_differs | b_differs
        return differs

    @cached_property
    def live(self) -> Mapping[Symbol, Guard]:
        """A parameter adds its share to a total even if, in its own variant, nothing reads the result."""
        statements = self.method.statements
        adds = self._differs(s.symbol for s in statements if s.op is op.CONSTANT and s.detail == 0)
        totals = [(s.symbol, adds.get(s.args[0], self.guards.always)) for s in statements if s.op is op.TOTAL]
        return self.needed([*((self.method.results[name], guard) for name, guard in self.stored.items()), *totals])

    @cached_property
    def mentioned(self) -> Mapping[str, Guard]:
        """Where the parameter and each state are read, written or asked about."""
        mentioned = {name: self.stored[name] | self.live.get(s, NEVER) for name, s in self.method.inputs.items()}
        for statement in self.method.statements:
            if statement.op is op.IS_NEW:
                mentioned[statement.detail.name] |= self.live.get(statement.symbol, NEVER)
        return mentioned

    @property
    def phases(self) -> set[Guard]:
        """Where each reduction, total and matrix operation runs."""
        return {g for s, g in self.live.items() if self.method[s].op.kind not in (Kind.INPUT, Kind.ELEMENTWISE)}

    @property
    def states(self) -> set[Guard]:
        """Where each state exists."""
        return {g for name, g in self.mentioned.items() if self.method[self.method.inputs[name]].op is op.STATE}


def add_deciding(
    method: Method, flags: Iterable[Symbol], candidates: list[Symbol], watched: Callable[[Variants], set[Guard]]
) -> list[Symbol]:
    """`flags`, and those of `candidates` that some watched guard would depend on. It stops just past the limit."""
    flags, candidates = list(flags), candidates[:_CANDIDATES]
    while candidates and len(flags) <= limits.FLAGS:
        room = max(limits.FLAGS - len(flags), 1)
        trial = Variants(method, (*flags, *candidates[:room]))
        guards = watched(trial)
        for index in range(len(flags), len(trial.flags)):
            if any(trial.guards.depends_on(guard, index) for guard in guards):
                flags.append(trial.flags[index])
        del candidates[:room]
    return flags


def find_variants(method: Method) -> Variants:
    """Flags, strings, None and rank always pick a variant; a numeric condition does if state or a phase hangs on it."""
    used = method.ancestors(*method.results.values())
    conditions = dict.fromkeys(s.args[0] for s in used if s.op is op.SELECT and method[s.args[0]].level.is_host)
    flags = [condition for condition in conditions if method[condition].is_discrete]
    numeric = [condition for condition in conditions if not method[condition].is_discrete]
    flags = add_deciding(method, flags, numeric, lambda trial: trial.phases | trial.states)
    if len(flags) > limits.FLAGS:
        what, advice = "the number of conditions that pick a variant", "split the rule into several"
        span = method[flags[limits.FLAGS]].span
        raise SpecError([diagnose(Problem.TOO_LARGE, span, what=what, limit=limits.FLAGS, advice=advice)])
    return Variants(method, tuple(condition for condition in conditions if condition in flags))
