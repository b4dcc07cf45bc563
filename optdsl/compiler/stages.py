"""Decides which statements run through torch, and the first stage at which each value is known."""

from collections.abc import Mapping
from dataclasses import dataclass

from sympy import Symbol

from optdsl.compiler import limits
from optdsl.compiler import operations as op
from optdsl.compiler.diagnostics import SpecError, diagnose
from optdsl.compiler.operations import Kind
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Method, Statement


@dataclass(frozen=True)
class Stages:
    in_torch: frozenset[Symbol]
    ready: Mapping[Symbol, int]  # a reduction, total or torch value is made at the end of the stage before

    def arrives(self, statement: Statement) -> bool:
        """Whether the value is handed to its stage, and not computed in it."""
        return statement.op.kind is not Kind.ELEMENTWISE or statement.symbol in self.in_torch


def find_stages(method: Method) -> Stages:
    in_torch = _torch_statements(method)
    ready = _first_stages(method, in_torch, 1)
    # Each block of torch code recomputes what it shares with another, so there is just one unless a total parts them.
    if in_torch and not any(statement.op is op.TOTAL for statement in method.statements):
        ready = _first_stages(method, in_torch, max(map(ready.__getitem__, in_torch)))
    return Stages(in_torch, ready)


def _first_stages(method: Method, in_torch: frozenset[Symbol], earliest_torch: int) -> dict[Symbol, int]:
    ready: dict[Symbol, int] = {}
    for statement in method.statements:
        if statement.symbol in in_torch:
            ready[statement.symbol] = max([earliest_torch, *(ready[a] + (a not in in_torch) for a in statement.args)])
        else:
            is_cut = statement.op.kind in (Kind.REDUCTION, Kind.TOTAL)
            ready[statement.symbol] = max((ready[arg] for arg in statement.args), default=0) + is_cut
        if ready[statement.symbol] > limits.STAGES:
            what, advice = "the number of reductions that wait for one another", "take fewer turns over the tensor"
            raise SpecError(
                [diagnose(Problem.TOO_LARGE, statement.span, what=what, limit=limits.STAGES, advice=advice)]
            )
    return ready


def _torch_statements(method: Method) -> frozenset[Symbol]:
    """What no sweep can do, and everything between two such things: a trip through memory would cost more."""
    misaligned = {s.symbol for s in method.statements if s.level.is_misaligned}
    into_products = {s.symbol for s in method.ancestors(*(s.symbol for s in method.statements if s.op is op.MATMUL))}
    seeds = {
        s.symbol
        for s in method.statements
        if s.op.kind is Kind.MATRIX
        or s.loops
        or (s.args and misaligned.intersection((s.symbol, *s.args)))
        or (s.op is op.BFLOAT16 and s.level.is_tensor and s.symbol in into_products)
    }
    after, before = set(seeds), set(seeds)
    for statement in method.statements:
        if statement.op is not op.TOTAL and after.intersection(statement.args):
            after.add(statement.symbol)
    for statement in reversed(method.statements):
        if statement.op is not op.TOTAL and statement.symbol in before:
            before.update(statement.args)
    return frozenset(after & before)
