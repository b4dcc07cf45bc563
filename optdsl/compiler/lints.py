"""Warnings about what is legal in a rule, but suspect."""

from optdsl.compiler.diagnostics import Diagnostic
from optdsl.compiler.rule import Rule


def lint(rule: Rule) -> list[Diagnostic]:
    """The warnings of a rule, in the order of their places."""
    return []
