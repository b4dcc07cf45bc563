"""A parameter's shape as a rule sees it: facts, and the shapes of its rows, columns and matrices."""

import math
from collections.abc import Sequence

import torch

from optdsl.interface import Fact
from optdsl.runtime.rule.description import Domain, Method, Rule, Values

Shape = tuple[int, ...]


def viewed(shape: Sequence[int], as_matrix: bool) -> Shape:
    """At least one axis, because torch promotes the dtype of a tensor with none like that of a number."""
    return (math.prod(shape[:1]), math.prod(shape[1:])) if as_matrix else tuple(shape) or (1,)


def lead_rows_cols(shape: Shape) -> tuple[int, int, int]:
    return math.prod(shape[:-2]), math.prod(shape[-2:-1]), math.prod(shape[-1:])


def domain_shape(shape: Shape, domain: str) -> Shape:
    """`shape` with the axes that `domain` lacks set to 1."""
    lacks = {"lead": (-2, -1), "rows": (-1,), "cols": (-2,), "elements": ()}[domain]
    return tuple(1 if axis - len(shape) in lacks else size for axis, size in enumerate(shape))


def domain_dims(rule: Rule, ndim: int, domain: Domain, axis: int | None = None) -> set[int]:
    """The parameter's dimensions that `domain` varies along, or that one of its last two axes stands for."""
    rows = {0} if rule.matrix_view else {ndim - 2}
    cols = set(range(1, ndim)) if rule.matrix_view else {ndim - 1}
    if axis is not None:
        return cols if axis == -1 else rows
    lacks = {"lead": rows | cols, "rows": cols, "cols": rows, "elements": set()}[domain]
    return set(range(ndim)) - lacks


def facts(rule: Rule, method: Method, shape: Shape, dtype: torch.dtype) -> Values:
    return {key: _fact(fact, shape, dtype, rule.matrix_view) for key, fact in method.facts.items()}


def _fact(fact: Fact, shape: Shape, dtype: torch.dtype, as_matrix: bool) -> float:
    match fact.name:
        case "ndim":
            return float(len(shape))
        case "numel":
            return float(math.prod(shape) * (1 + dtype.is_complex))
        case "shape":
            return float(shape[fact.axis]) if -len(shape) <= fact.axis < len(shape) else math.nan
        case "lead" | "rows" | "cols":
            return float(lead_rows_cols(viewed(shape, as_matrix))[("lead", "rows", "cols").index(fact.name)])
    return float(getattr(torch.finfo(dtype), fact.name.removeprefix("product_")))
