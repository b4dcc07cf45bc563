"""Chooses the rank that keeps each sharded parameter's matrix state, and so does its matrix work."""

import math
from collections import Counter, defaultdict
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from optdsl.runtime.params import shapes
from optdsl.runtime.params.dtensor import Sharding
from optdsl.runtime.rule.description import Groups, Rule

Owners = dict[int, int]  # by the parameter's id

# State stays where it was made, so a parameter keeps its first owner through any change of the groups.
_first_owners: Any = WeakIdKeyDictionary()


def assign_owners(rule: Rule, groups: Groups) -> Owners:
    """A new parameter goes to the rank with the fewest of its shape, and then the least work."""
    owners: Owners = {}
    alike: dict[Any, Counter[int]] = defaultdict(Counter)
    work: dict[Any, Counter[int]] = defaultdict(Counter)
    for param in (param for group in groups for param in group["params"]) if rule.matrix_states else ():
        if (sharding := Sharding.of(param)) and (dim := sharding.only_cut) is not None:
            counts, loads = alike[sharding.mesh, dim, param.shape], work[sharding.mesh, dim]
            owner = min((counts[rank], loads[rank], rank) for rank in range(sharding.mesh.size(dim)))[-1]
            owners[id(param)] = owner = _first_owners.setdefault(param, owner)
            counts[owner] += 1
            loads[owner] += cost(shapes.viewed(param.shape, rule.matrix_view))
    return owners


def cost(shape: shapes.Shape) -> int:
    """The cost of multiplying a matrix by its transpose, the cheaper way round."""
    return math.prod(shape) * min(shapes.lead_rows_cols(shape)[1:])
