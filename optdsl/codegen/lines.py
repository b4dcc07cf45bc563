"""Puts a block's lines in the spec's order, each under the statements of the spec that it comes from."""

from collections.abc import Iterable, Set
from dataclasses import dataclass

from sympy import Symbol

from optdsl.codegen.text import excerpt
from optdsl.compiler.guards import Guard
from optdsl.compiler.rule import Method, Origin, Statement


@dataclass(frozen=True)
class Line:
    when: Guard
    code: str
    place: Symbol | None = None  # the value that it computes or stores
    origins: Set[Origin] = frozenset()


def own_origin(statement: Statement) -> set[Origin]:
    return {statement.origin} if statement.origin else set()


def in_order(method: Method, lines: Iterable[Line]) -> list[Line]:
    """A value's store follows its definition, so that one quotation serves both."""
    return sorted(lines, key=lambda line: method.positions[line.place])


def quoted(lines: Iterable[Line], sign: str, indent: int) -> list[tuple[Guard, str]]:
    """The code, with comments that fit on a line after `indent` spaces. What was just quoted is not quoted again."""
    result: list[tuple[Guard, str]] = []
    above: Set[Origin] = set()
    for line in lines:
        if not line.origins <= above:
            for origin in sorted(line.origins - above):
                result += [(line.when, comment) for comment in excerpt(origin.text, sign, indent)]
            above = line.origins
        result.append((line.when, line.code))
    return result
