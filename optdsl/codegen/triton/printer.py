"""Prints a Plan as Triton kernels."""

from optdsl.codegen.names import Names
from optdsl.codegen.text import MARK
from optdsl.compiler.plan import Plan


def print_triton(plan: Plan, names: Names) -> str:
    return f"# {MARK}\n"
