"""Warnings about matrix work that costs more than it looks, or means something else."""

from collections.abc import Iterator

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.diagnostics import Diagnostic, diagnose
from optdsl.compiler.problems import Suspicion
from optdsl.compiler.rule import Method, Statement

_LINEAR = (op.ADD, op.SUB, op.MUL, op.DIV, op.LERP, op.SELECT, op.EXPAND)


def branches_that_cannot_skip(method: Method) -> Iterator[Diagnostic]:
    """Costly work that only one side of a choice uses, where the choice is made on the device."""
    used = method.ancestors(*method.results.values())
    choices = {s.symbol: s for s in used if s.op is op.SELECT and _is_late(method[s.args[0]])}
    needed_anyway = set(method.results.values())
    for statement in reversed(used):
        if statement.symbol in needed_anyway:
            needed_anyway.update(statement.args[:1] if statement.symbol in choices else statement.args)
    costly = {s.symbol for s in used if s.op in op.COSTLY} - needed_anyway
    reported = set()
    for condition, *sides in (choice.args for choice in choices.values()) if costly else ():
        if_true, if_false = ({s.symbol for s in method.ancestors(side)} for side in sides)
        if condition not in reported and (wasted := costly & (if_true ^ if_false)):
            reported.add(condition)
            work = max((method[symbol].op for symbol in wasted), key=op.COSTLY.index)
            yield diagnose(Suspicion.CANNOT_SKIP, method[condition].span, work="@" if work is op.MATMUL else work.name)


def _is_late(condition: Statement) -> bool:
    return not (condition.is_foreseeable or condition.level.is_tensor)  # `where` with a mask is no branch


def elementwise_powers(method: Method) -> Iterator[Diagnostic]:
    grams = _gram_matrices(method, set())
    grams = _gram_matrices(method, {method.inputs[name] for name, new in method.results.items() if new in grams})
    for statement in method.ancestors(*method.results.values()):
        # Small whole powers have become products, and a negative one a division.
        is_inverse = statement.op is op.DIV and not method[statement.args[0]].level.is_tensor
        if (statement.op in (op.POW, op.SQRT) and statement.args[0] in grams) or (
            is_inverse and statement.args[1] in grams
        ):
            yield diagnose(Suspicion.ELEMENTWISE_POWER, statement.span)


def _gram_matrices(method: Method, grams: set[Symbol]) -> set[Symbol]:
    """`grams`, the products of a matrix with its own transpose, and the sums and multiples of all these."""
    for statement in method.statements:
        pairs = (statement.args, statement.args[::-1]) if statement.op is op.MATMUL else ()
        is_gram = any(method[a].op is op.TRANSPOSE and method[a].args == (b,) for a, b in pairs)
        is_hadamard = statement.op in (op.MUL, op.DIV) and all(method[arg].level.is_tensor for arg in statement.args)
        if is_gram or (statement.op in _LINEAR and not is_hadamard and grams.intersection(statement.args)):
            grams.add(statement.symbol)
    return grams
