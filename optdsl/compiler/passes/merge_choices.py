"""Shortens a choice whose side is another choice on the same condition."""

from dataclasses import replace

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.rule import Method, Statement


def merge_choices(method: Method) -> Method:
    merged: dict[Symbol, Statement] = {}
    for statement in method.statements:
        if statement.op is op.SELECT:
            args = list(statement.args)
            for side in (1, 2):
                inner = merged[args[side]]
                if inner.op is op.SELECT and inner.args[0] == args[0] and merged[inner.args[side]].level == inner.level:
                    args[side] = inner.args[side]
            statement = replace(statement, expr=op.SELECT.node(*args, evaluate=False))
        merged[statement.symbol] = statement
    return replace(method, statements=tuple(merged.values()))
