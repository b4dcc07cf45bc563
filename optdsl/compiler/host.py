"""Evaluates what a method knows before it sees a tensor, for given hyperparameters and a given shape."""

import math
from collections.abc import Mapping
from typing import Any

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.rule import Method, Rule
from optdsl.interface import SEED, Fact

Shape = tuple[int, ...]

_FLOAT32 = {"eps": 2.0**-23, "tiny": 2.0**-126, "max": 2.0**128 - 2.0**104, "min": 2.0**104 - 2.0**128}


def defaults(rule: Rule) -> dict[str, Any]:
    """A seed that the constructor would choose is 0 here, so that what is derived from these values repeats."""
    values = {own.name: own.default for own in rule.hyperparameters if own.has_default}
    return values | {SEED: 0} if rule.draws and values.get(SEED, 0) is None else values


def lead_rows_cols(rule: Rule, shape: Shape) -> tuple[int, int, int]:
    if rule.matrix_view:
        return 1, math.prod(shape[:1]), math.prod(shape[1:])
    return math.prod(shape[:-2]), math.prod(shape[-2:-1]), math.prod(shape[-1:])


def evaluate(
    rule: Rule, method: Method, values: Mapping[str, Any], shape: Shape, count: int | None = None
) -> dict[Symbol, Any]:
    """For a float32 parameter on a GPU. What depends on a hyperparameter that `values` lacks is left out.

    With a `count`, it is for that step, when all state exists. Without one, no branch on the count is decided.
    """
    known: dict[Symbol, Any] = {}
    for statement in method.statements:
        if statement.op is op.CONSTANT:
            known[statement.symbol] = statement.detail
        elif statement.op is op.COUNT_IS_KNOWN:
            known[statement.symbol] = count is not None
        elif statement.op is op.FORESEEN:
            known[statement.symbol] = count is not None and known.get(statement.args[0], False)
        elif statement.op in (op.STEP, op.IS_NEW) and count is not None:
            known[statement.symbol] = float(count) if statement.op is op.STEP else False
        elif statement.op is op.FACT:
            known[statement.symbol] = _fact(rule, statement.detail, shape)
        elif statement.op is op.QUESTION and statement.detail.hyperparameter in values:
            known[statement.symbol] = statement.detail.answer(values[statement.detail.hyperparameter])
        elif statement.op.fold and all(arg in known for arg in statement.args):
            known[statement.symbol] = statement.op.fold(*(known[arg] for arg in statement.args))
    return known


def _fact(rule: Rule, fact: Fact, shape: Shape) -> float:
    if fact.name == "shape":
        return float(shape[fact.axis]) if -len(shape) <= fact.axis < len(shape) else math.nan
    lead, rows, cols = lead_rows_cols(rule, shape)
    sizes = {"ndim": len(shape), "numel": math.prod(shape), "lead": lead, "rows": rows, "cols": cols}
    return float({**sizes, **_FLOAT32, "product_eps": 2.0**-10}[fact.name])
