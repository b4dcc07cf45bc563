"""The compiler's stages, in order: parse, simplify, plan, prove."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from optdsl.compiler.passes.drop_unused import drop_unused
from optdsl.compiler.passes.merge_choices import merge_choices
from optdsl.compiler.plan import Plan
from optdsl.compiler.planning import make_plan
from optdsl.compiler.proofs import state_codes
from optdsl.compiler.rule import Method, Rule
from optdsl.compiler.sparse import check_sparse
from optdsl.compiler.verify import verify
from optdsl.followed import Followed
from optdsl.interface import Code

PASSES = (merge_choices, drop_unused)


@dataclass(frozen=True)
class Compiled:
    rule: Rule
    plans: tuple[Plan, ...]  # one per method, `step` first
    codes: Mapping[str, Code]  # how each element state is held in 8 bits
    followed: Followed = field(default_factory=Followed)  # from the data file beside the spec


def compile_rule(rule: Rule) -> Compiled:
    rule = replace(rule, methods=tuple(map(_simplify, rule.methods)))
    plans = tuple(make_plan(rule, method) for method in rule.methods)
    check_sparse(plans[0])
    return Compiled(rule, plans, state_codes(rule))


def _simplify(method: Method) -> Method:
    verify(method)
    for run_pass in PASSES:
        method = run_pass(method)
        verify(method)
    return method
