"""Prints a set of variants as a condition, and groups Python lines under such conditions."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from optdsl.codegen.names import Names
from optdsl.compiler.guards import Guard
from optdsl.compiler.plan import Plan


@dataclass(frozen=True)
class Logic:
    """How a language spells conditions. `flag` is formatted with the flag's name in lower and in upper case."""

    flag: str
    negation: str = "not "
    conjunction: str = " and "
    disjunction: str = " or "
    true: str = "True"
    false: str = "False"

    def name(self, flag: str) -> str:
        return self.flag.format(lower=flag, upper=flag.upper())


@dataclass(frozen=True)
class Conditions:
    plan: Plan
    names: Names
    logic: Logic

    def text(self, guard: Guard, within: Guard | None = None) -> str:
        flags = [self.logic.name(name) for name in self.names.flags.values()]
        terms = self.plan.variants.guards.terms(guard, within)
        parts = []
        for term in terms:
            literals = [flags[index] if value else self.logic.negation + flags[index] for index, value in term]
            part = self.logic.conjunction.join(literals) or self.logic.true
            parts.append(f"({part})" if len(terms) > 1 and len(literals) > 1 else part)
        return self.logic.disjunction.join(parts) or self.logic.false

    def guarded(self, lines: Iterable[tuple[Guard, str]], within: Guard) -> list[str]:
        """Python lines, with an `if` around each run that only some variants need."""
        result, previous = [], within
        for guard, run in groupby(lines, key=lambda line: line[0] & within):
            if guard == within:
                result += [text for _, text in run]
            elif guard:
                is_else = guard == within & ~previous
                result += ["else:" if is_else else f"if {self.text(guard, within)}:"]
                result += [f"    {text}" for _, text in run]
                guard = within if is_else else guard
            previous = guard or previous
        return result
