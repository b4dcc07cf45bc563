"""Compiles a RULE argument that applies modifiers, such as `Cautious(Lion)`. It is parsed and never evaluated."""

import ast
import difflib
from dataclasses import dataclass, replace
from pathlib import Path

import click

from optdsl import modifiers
from optdsl.build.followed import read_followed
from optdsl.compiler.driver import Compiled, compile_rule
from optdsl.compiler.frontend.definitions import definition_of, find_definition
from optdsl.compiler.frontend.file_scope import Files
from optdsl.compiler.frontend.parse import parse_definition
from optdsl.compiler.frontend.source import Source, parse_source
from optdsl.compiler.frontend.values import MISSING, Value
from optdsl.compiler.rule import Rule
from optdsl.report.specs import catalogue


@dataclass(frozen=True)
class _CommandLine:
    """The names that an argument may use: those of its spec file, and then the catalogue's in any letter case."""

    source: Source
    files: Files
    spec: Path | None

    def names(self) -> list[str]:
        return [*catalogue(), *modifiers.__all__]

    def lookup(self, name: str) -> Value:
        own = self.files.open(self.spec).lookup(name) if self.spec else MISSING
        spelled = {known.lower(): known for known in self.names()}.get(name.lower())
        return self.files.catalogue(spelled) if own is MISSING and spelled else own


def is_composition(text: str) -> bool:
    """Whether it is a call, with nothing but names and such calls among its arguments."""

    def is_plain(node: ast.expr) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and (node.args or node.keywords):
            return all(map(is_plain, (*node.args, *(keyword.value for keyword in node.keywords))))
        return isinstance(node, ast.Name)

    try:
        return not text.isidentifier() and text.endswith(")") and is_plain(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def parse_composition(expression: str, spec: Path | None) -> Rule:
    scope = _CommandLine(parse_source(expression, "RULE"), Files(), spec)
    (statement,) = scope.source.tree.body
    assert isinstance(statement, ast.Expr)
    for name in (node.id for node in ast.walk(statement) if isinstance(node, ast.Name)):
        if scope.lookup(name) is MISSING:
            known = {each.lower(): each for each in scope.names()}
            close = difflib.get_close_matches(name.lower(), known, 1)
            advice = f"Did you mean {known[close[0]]}?" if close else f"For your own, write mine.py:{expression}."
            raise click.UsageError(f"'{name}' is neither a rule nor a modifier. {advice}")
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        callee = definition_of(scope.lookup(name := ast.unparse(call.func)))
        if callee is None or callee.is_rule:
            raise click.UsageError(f"'{name}' is no modifier, so it takes only settings, as in {name}(lr=0.01)")
    definition = find_definition(statement.value, scope)
    if definition is None or not definition.is_rule:
        raise click.UsageError(f"cannot read {expression}: write it as in Cautious(Lion)")
    return parse_definition(definition)


def compile_composition(rule: Rule) -> Compiled:
    return replace(compile_rule(rule), followed=read_followed(Path(rule.place.path), [rule], are_all=False)[rule.name])
