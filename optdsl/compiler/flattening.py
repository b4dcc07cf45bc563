"""Finds the variants whose result changes when an engine cuts the model into other pieces than its parameters."""

from collections import defaultdict

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.guards import NEVER, Guard
from optdsl.compiler.variants import Variants
from optdsl.interface import SHAPE_FACTS


def reads_shape(variants: Variants) -> Guard:
    guard = NEVER
    for symbol, live in variants.live.items():
        statement = variants.method[symbol]
        guard |= live if statement.op is op.FACT and statement.detail.name in SHAPE_FACTS else NEVER
    return guard


def reduces_each_parameter(variants: Variants) -> Guard:
    """Where a reduction is more than a share of a total. A dot product's total is the same however the model is cut."""
    method, found = variants.method, NEVER
    shares: dict[Symbol, Guard] = defaultdict(int)  # where each value is linear in sums over the parameter
    for symbol, live in variants.live.items():
        statement = method[symbol]
        operands = [shares[arg] & part for arg, part in variants.operands(statement, live)]
        some = NEVER
        for each in operands:
            some |= each
        if variants.is_static(statement) or statement.op is op.NEG:
            shares[symbol] = some
        elif statement.op in (op.ADD, op.SUB):
            shares[symbol] = operands[0] & operands[1]
        elif statement.op in (op.MUL, op.DIV) and statement.level.domain is None:
            shares[symbol] = operands[0] ^ operands[1] if statement.op is op.MUL else operands[0] & ~operands[1]
        elif statement.op is op.SUM:
            shares[symbol] = live & ~some
        if statement.op in (op.TOTAL, op.AMAX):
            found |= live & ~some if statement.op is op.TOTAL else live
        else:
            found |= some & ~shares[symbol]
    for result in method.results.values():
        found |= shares[result]
    return found
