"""Finds the torch code that only multiplies, and the state that can be stored before such code runs.

That code is bound to scratch before a step begins, so it cannot fail for want of memory, and nothing needs calling off.
A momentum that is stored in the first sweep saves the last one reading it and the gradient again.
"""

from collections.abc import Callable, Container

from optdsl.compiler import operations as op
from optdsl.compiler.guards import NEVER, Guard
from optdsl.compiler.levels import Domain
from optdsl.compiler.operations import Kind
from optdsl.compiler.plan import Block
from optdsl.compiler.rule import Method, Statement
from optdsl.compiler.stages import Stages
from optdsl.compiler.variants import Variants


def only_multiplies(method: Method, block: Block, numbers: Container[object]) -> Guard:
    """Where a block of torch code is products of whole matrices, whose factors and turns are among `numbers`."""
    given, guard = {read.symbol for read in block.reads}, block.when
    for symbol, when in block.live.items():
        statement = method[symbol]
        is_matrix = statement.level.is_tensor and not statement.is_condition
        if not (symbol in numbers or (is_matrix and symbol in given) or _passes_matrices(method, statement, numbers)):
            guard &= ~when
    return guard


def _passes_matrices(method: Method, statement: Statement, numbers: Container[object]) -> bool:
    operation, args = statement.op, statement.args
    if operation is op.LOOP:
        pairs = zip(args[1::2], args[2::2], strict=True)
        return all(method[value].level.fills(method[carry].level) for carry, value in pairs)
    if operation in (op.SELECT, op.LOOP_CARRY):
        return args[0] in numbers and all(method[arg].level.fills(statement.level) for arg in args[1:])
    return operation in (*op.PRODUCTS, op.TRANSPOSE, op.NARROW, op.LOOP_RESULT)


def early_stores(
    variants: Variants, staging: Stages, within: Guard, is_kept: Callable[[Statement], bool]
) -> dict[str, Guard]:
    """Where each state that feeds a product is stored in the first stage. No later sweep may need its old value."""
    method, ready = variants.method, staging.ready
    feeding = {statement.symbol for statement in method.ancestors(*staging.in_torch)}
    feeding |= {s.symbol for s in method.statements if s.op is op.SELECT and feeding.intersection(s.args[1:])}
    early = {
        name: variants.stored[name] & within
        for name, new in method.results.items()
        if new in feeding and not ready[new] and method[method.inputs[name]].op is op.STATE
        if method[method.inputs[name]].level.domain is Domain.ELEMENTS
    }
    later = []
    for symbol, when in variants.live.items():
        if method[symbol].op.kind is Kind.REDUCTION and ready[symbol] > 1 and symbol not in staging.in_torch:
            later.append((method[symbol].args[0], when))
        elif ready[symbol] and not staging.arrives(method[symbol]):
            later.append((symbol, when))
    while True:
        late = [(method.results[name], when & ~early.get(name, NEVER)) for name, when in variants.stored.items()]
        needed = variants.needed([*later, *late], lambda statement: staging.arrives(statement) or is_kept(statement))
        fewer = {name: when & ~needed.get(method.inputs[name], NEVER) for name, when in early.items()}
        if fewer == early:
            return {name: when for name, when in early.items() if when}
        early = fewer
