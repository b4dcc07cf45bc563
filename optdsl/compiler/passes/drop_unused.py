"""Removes statements that no result and no check depends on."""

from dataclasses import replace

from optdsl.compiler.rule import Method


def drop_unused(method: Method) -> Method:
    roots = (*method.inputs.values(), *method.results.values(), *(check.condition for check in method.checks))
    roots += tuple(size for sizes in method.sizes.values() for size in sizes)
    return replace(method, statements=tuple(method.ancestors(*roots)))
