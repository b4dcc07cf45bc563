"""Eager code in which only computations stand under conditions, and a branch on the count is printed once.

What a variant does not compute is UNSET. Loading, choosing and handing on such a value is harmless.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from sympy import Symbol

from optdsl.codegen.eager.expressions import LOGIC, EagerExpressions
from optdsl.codegen.lines import Line
from optdsl.codegen.names import Names
from optdsl.codegen.text import Text
from optdsl.compiler import operations as op
from optdsl.compiler.count_branches import unflagged_choice, where_known
from optdsl.compiler.guards import Guard
from optdsl.compiler.plan import Plan
from optdsl.compiler.rule import Statement
from optdsl.compiler.variants import Variants

UNSET = "runtime.UNSET"


class BranchingExpressions(EagerExpressions):
    def __init__(
        self, plan: Plan, names: Names, live: Mapping[Symbol, Guard], given: list[Symbol], roots: list[Symbol]
    ) -> None:
        self.plan, method = plan, plan.method
        choices = (unflagged_choice(method, method[symbol]) for symbol in live if symbol not in given)
        self._branches = {choice.symbol: choice for choice in choices if choice and self._can_join(choice, live, given)}
        parts = {part for symbol in self._branches for part in method[symbol].args[1:]}
        self._operands_of_branches = {arg for choice in self._branches.values() for arg in choice.args}
        statements = tuple(self._branches.get(each.symbol, each) for each in method.statements)
        joined = replace(plan, variants=Variants(replace(method, statements=statements), plan.variants.flags))
        self._computes: set[Symbol] = set()  # what must stand under its condition
        super().__init__(joined, names, {s: when for s, when in live.items() if s not in parts}, given, roots)

    def _can_join(self, choice: Statement, live: Mapping[Symbol, Guard], given: list[Symbol]) -> bool:
        """The condition's variable will hold the variant's flag if the count is known, so nothing else may need it."""
        parts = self.plan.method[choice.symbol].args[1:]
        is_whole = all(symbol in live for symbol in (*parts, *choice.args)) and not set(parts).intersection(given)
        is_whole = is_whole and not live[choice.args[0]] & where_known(self.plan.variants)
        return is_whole and not any(self._needs_spreading(side, choice.level) for side in choice.args[1:])

    def needs_variable(self, statement: Statement) -> bool:
        return statement.symbol in self._operands_of_branches and statement.symbol in self._computes

    def spelling(self, statement: Statement) -> str:
        return "ops.branch({0}, {1}, {2})" if statement.symbol in self._branches else super().spelling(statement)

    def _is_deferred(self, statement: Statement, position: int, text: Text) -> bool:
        return statement.symbol not in self._branches and super()._is_deferred(statement, position, text)

    def print(self, statement: Statement) -> Text:
        only_chooses = statement.symbol in self._branches or self.plan.variants.is_static(statement)
        sides = [i for i in (1, 2) if only_chooses and statement.args[i] in self._operands(statement)]
        are_plain = (self.operand(statement, i) == self.text(statement.args[i]) for i in sides)
        if not (only_chooses and all(are_plain) and all(self.is_harmless(statement.args[i]) for i in sides)):
            self._computes.add(statement.symbol)
        return super().print(statement)

    def is_harmless(self, symbol: Symbol) -> bool:
        """Whether its text can be evaluated in any variant."""
        return symbol not in self._inline or symbol not in self._computes

    def _assignment(self, statement: Statement) -> list[Line]:
        if statement.symbol in self._computes or statement.loops:
            return super()._assignment(statement)
        line = self.definition(
            statement.symbol, f"{self.names[statement.symbol]} = {self.definitions[statement.symbol]}"
        )
        return [replace(line, when=self.plan.variants.guards.always)]

    def lines(self, symbols: Iterable[Symbol], loops: tuple[Symbol, ...] = ()) -> list[Line]:
        return super().lines((symbol for symbol in symbols if symbol in self._live), loops)

    def preamble(self, within: Guard, handed: Iterable[Symbol]) -> list[Line]:
        """Follows the first loads. It sets the variables that choices read, and those that are `handed` on."""
        variants, names, method = self.plan.variants, self.names, self.plan.method
        choices = (symbol for symbol in self._live if symbol in self.definitions and symbol not in self._computes)
        read = {arg for symbol in (*choices, *self._branches) for arg in method[symbol].args}
        read.update(filter(self.is_harmless, handed))
        for symbol in reversed([*self._inline]):
            read.update(method[symbol].args if symbol in read else ())
        assigned = read & self._computes & self.definitions.keys() | {s for s in read if method[s].op is op.LOOP_RESULT}
        unset = [names[symbol] for symbol, when in self._live.items() if symbol in assigned and within & ~when]
        lines = [Line(within, " = ".join((*unset[i : i + 4], UNSET))) for i in range(0, len(unset), 4)]
        conditions = {choice.args[0] for choice in self._branches.values()}
        for flag in (flag for flag in names.other_sides if method[flag].args[0] in conditions):
            lines.append(
                Line(where_known(variants), f"{names[method[flag].args[0]]} = {LOGIC.name(names.flags[flag])}")
            )
        return lines
