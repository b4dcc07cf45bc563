"""A stage as one sweep over a flat list, for matrices of one element, such as those of a 1 by 1 convolution.

Their rows and columns are as many as their elements, so values that pass through scratch would triple the traffic.
Here a reduction along an axis is its only term, and each sweep computes such values again.
"""

from collections.abc import Iterable
from dataclasses import replace

from optdsl.compiler.guards import NEVER, Guard
from optdsl.compiler.levels import Domain
from optdsl.compiler.plan import Access, Block, Memory, Plan, Role, Stage, Sweep


def flat_sweeps(plan: Plan) -> dict[int, Sweep]:
    """By its index, the flat sweep of each stage that stores or reduces a parameter. Empty if one needs scratch."""
    is_last = plan.storing == len(plan.stages) - 1  # or a later stage would need values that are overwritten
    if plan.rule.matrix_view or not is_last or any(stage.torch.when for stage in plan.stages):
        return {}
    found = {}
    for index, stage in enumerate(plan.stages):
        # The flat sweep is launched, and its reductions are combined, in the place of the one over elements.
        host = next((sweep for sweep in stage.sweeps if sweep.domain is Domain.ELEMENTS), None)
        when = host.block.when & plan.needs_axes if host else NEVER
        for sweep in (sweep for sweep in stage.sweeps if sweep is not host):
            stores = (write.when & ~when for write in sweep.block.writes if write.memory is Memory.TENSOR)
            if any(stores) or any(reduction.role is Role.WHOLE for reduction in sweep.reductions):
                return {}
        if host and when and (flat := _flat_sweep(plan, stage, host, when)).block.live:
            found[index] = flat
    return found


def _flat_sweep(plan: Plan, stage: Stage, host: Sweep, when: Guard) -> Sweep:
    def within(accesses: Iterable[Access]) -> tuple[Access, ...]:
        return tuple(replace(each, when=each.when & when) for each in accesses if each.when & when)

    writes = within(write for sweep in stage.sweeps for write in sweep.block.writes if write.memory is Memory.TENSOR)
    reductions = within(each for each in host.reductions if each.role is Role.WHOLE)
    roots = [(write.symbol, write.when) for write in writes]
    roots += [(plan.method[each.symbol].args[0], each.when) for each in reductions]
    given = {read.symbol: read for s in plan.sweeps for read in s.block.reads if read.memory is not Memory.SCRATCH}
    live = plan.variants.needed(roots, lambda statement: statement.symbol in given)
    reads = tuple(replace(given[symbol], when=guard) for symbol, guard in live.items() if symbol in given)
    return Sweep(Domain.ELEMENTS, Block(when, live, reads, writes), reductions)
