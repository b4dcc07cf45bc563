"""What must be known of a rule to choose its parameters and their groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from optdsl.interface import OPTIONS
from optdsl.runtime.distributed.needs import find_needs
from optdsl.runtime.params.describe import check_groups
from optdsl.runtime.rule.description import Rule
from optdsl.runtime.rule.hyperparameters import Reader

_VECTOR_LENGTH = 256  # ordinary enough to pass a rule's checks of sizes


@dataclass(frozen=True)
class Traits:
    """A rule's answers, for one optimizer's hyperparameters."""

    name: str
    hyperparameters: frozenset[str]
    options: frozenset[str]  # those whose names it does not use for itself
    refuses_vectors: bool
    takes_matrices: bool  # it sees each parameter as one matrix, with a row for each first index
    needs_chunks: bool  # where a parameter ends may change its update, and the optimizer has no `chunks` of its own
    has_optional_rank: bool  # it has a `rank`, and takes None for no projection
    has_shared_state: bool  # as a rule has that finds its own rate
    by_rows: bool  # its authors treat each row as a parameter of its own
    has_further_norms: bool  # it reduces a parameter more than once, or sees it as a matrix


def find_traits(rule: Rule, defaults: Mapping[str, Any]) -> Traits:
    options = frozenset(OPTIONS.keys() - rule.group_keys)
    group = {key: value for key, value in defaults.items() if key != "chunks" or key not in options}
    try:
        check_groups(rule, [group | {"params": [torch.empty(_VECTOR_LENGTH, device="cpu")]}])
        refuses_vectors = False
    except ValueError:
        refuses_vectors = True
    # Not `is_elementwise`: a rule with only a scalar state or a total gains nothing, and chunks may gather its shards.
    answers = Reader(rule, rule.step).read([group | {"params": []}]).of_group(0)
    sees_ends = bool(find_needs(rule, rule.step, answers).whole_parameters)
    needs_chunks = (sees_ends or rule.matrix_view) and "chunks" in options and defaults.get("chunks") is None
    return Traits(
        rule.name,
        frozenset(rule.hyperparameters),
        options,
        refuses_vectors,
        rule.matrix_view,
        needs_chunks,
        has_optional_rank="none" in rule.hyperparameters.get("rank", ()),
        has_shared_state=bool(rule.shared_states),
        by_rows=rule.followed.blocks == "rows",
        has_further_norms=rule.matrix_view or sum(len(sweep.reductions) for sweep in rule.step.sweeps) > 1,
    )
