"""Reads from a Plan the state that one variant keeps and the bytes that its sweeps move, for float32."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from optdsl.compiler import host
from optdsl.compiler import operations as op
from optdsl.compiler.guards import Guard
from optdsl.compiler.levels import Domain
from optdsl.compiler.plan import Access, Memory, Plan, Role
from optdsl.interface import GRADIENT_COLUMN, StateKind

DEFAULT_SHAPE = (1024, 1024)
_FLOAT, _DOUBLE = 4, 8


@dataclass(frozen=True)
class StateCost:
    name: str
    kind: StateKind
    bytes_per_parameter: float


@dataclass(frozen=True)
class Phase:
    title: str
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    reductions: int = 0
    bytes_per_parameter: float | None = None  # None: not a sweep
    is_full_sweep: bool = False


@dataclass(frozen=True)
class Costs:
    states: tuple[StateCost, ...]
    phases: tuple[Phase, ...]
    uses_torch: bool  # for matrix products, whose traffic is not counted

    @property
    def state_bytes(self) -> float:
        return sum(state.bytes_per_parameter for state in self.states)

    @property
    def moved_bytes(self) -> float:
        return sum(phase.bytes_per_parameter or 0 for phase in self.phases)

    @property
    def sweeps(self) -> int:
        return sum(phase.is_full_sweep for phase in self.phases)


def amount(size: float) -> str:
    """Bytes per parameter, to the precision that matters."""
    return "<0.01" if 0 < size < 0.005 else f"{round(size, 2):g}"


def find_costs(plan: Plan, values: Mapping[str, Any], shape: host.Shape = DEFAULT_SHAPE) -> Costs:
    """A flag that hangs on a hyperparameter with no value counts as off."""
    rule, known = plan.rule, host.evaluate(plan.rule, plan.method, values, shape)
    variant = sum(bool(known.get(flag)) << position for position, flag in enumerate(plan.variants.flags))
    lead, rows, cols = host.lead_rows_cols(rule, shape)
    counts = {Domain.LEAD: lead, Domain.ROWS: lead * rows, Domain.COLS: lead * cols, Domain.ELEMENTS: math.prod(shape)}
    shares = {domain: count / math.prod(shape) for domain, count in counts.items()}
    tensors = {column: name for name, column in plan.columns.items()} | {GRADIENT_COLUMN: rule.gradient}

    def holds(guard: Guard) -> bool:
        return bool(guard >> variant & 1)

    def moved(accesses: Iterable[Access]) -> tuple[str, ...]:
        return tuple(
            tensors[access.index] if access.memory is Memory.TENSOR else "a temporary"
            for access in sorted(accesses, key=lambda access: (access.memory is not Memory.TENSOR, access.index))
            if holds(access.when) and access.role is Role.ELEMENT
        )

    phases, uses_torch = [], False
    for stage in plan.stages:
        for sweep in (sweep for sweep in stage.sweeps if holds(sweep.block.when)):
            reads, writes = moved(sweep.block.reads), moved(sweep.block.writes)
            size = _FLOAT * len(reads + writes) * shares[sweep.domain]
            reductions = sum(holds(access.when) for access in sweep.reductions)
            title = {Domain.LEAD: "matrices", Domain.COLS: "columns"}.get(sweep.domain, sweep.domain.name.lower())
            phases.append(Phase(f"over {title}", reads, writes, reductions, size, sweep.domain is Domain.ELEMENTS))
        if totals := sum(holds(plan.variants.live[total]) for total in stage.totals):
            phases.append(Phase("over the whole model", reductions=totals))
        if holds(stage.torch.when):
            has_products = any(plan.method[symbol].op is op.MATMUL for symbol in stage.torch.live)
            phases.append(Phase(f"{'matrix products' if has_products else 'loops and transposes'}, in torch"))
            uses_torch = True

    states = []
    for state in (state for state in rule.states if holds(plan.variants.mentioned[state.name])):
        domain = plan.method[plan.method.inputs[state.name]].level.domain
        size = _FLOAT * shares[domain] if domain else _DOUBLE / math.prod(shape)
        states.append(StateCost(state.name, state.kind, size))
    return Costs(tuple(states), tuple(phases), uses_torch)
