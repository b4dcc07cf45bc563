"""The Plan: a method as stages of scalar programs, sweeps and combines, the same for every back end."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from sympy import Symbol

from optdsl.compiler.guards import NEVER, Guard
from optdsl.compiler.levels import Domain
from optdsl.compiler.products import from_bfloat16, host_numbers
from optdsl.compiler.rule import Method, Rule
from optdsl.compiler.stages import Stages
from optdsl.compiler.variants import Variants
from optdsl.interface import GRADIENT_COLUMN, Width


class Memory(Enum):
    """Where a kernel finds or leaves a value."""

    TENSOR = "tensor"  # the parameter, the gradient, the step count or state, through the table of pointers
    NUMBER = "number"  # float64, one per launch
    SLOT = "slot"  # float64, one per parameter
    SCRATCH = "scratch"  # in the type of the arithmetic unless it has a width, for the length of one step


class Role(Enum):
    """How a value lines up with a sweep, which sees its domain as (lead, rows, cols)."""

    WHOLE = "whole"  # one for the parameter
    LEAD = "lead"
    ROW = "row"
    COL = "col"
    ELEMENT = "element"


@dataclass(frozen=True)
class Access:
    """One load, store or partial reduction. `index` counts within `memory`; a tensor's is its column of pointers."""

    symbol: Symbol
    when: Guard
    memory: Memory
    index: int
    role: Role = Role.WHOLE
    width: Width | None = None  # of a value in scratch


@dataclass(frozen=True)
class Block:
    """Straight-line code: load `reads`, compute the rest of `live` in order, store `writes`."""

    when: Guard
    live: Mapping[Symbol, Guard]
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]


@dataclass(frozen=True)
class Sweep:
    domain: Domain
    block: Block
    reductions: tuple[Access, ...]  # the symbol is the reduction's, and its operand is live in the block


@dataclass(frozen=True)
class Stage:
    """In order: the scalar program, the sweeps with their combines, then the totals and the torch code."""

    scalars: Block
    sweeps: tuple[Sweep, ...]
    totals: tuple[Symbol, ...]
    torch: Block
    only_multiplies: Guard  # where the torch code can be bound to scratch: see `early_stores.py`


@dataclass(frozen=True)
class Plan:
    rule: Rule
    variants: Variants
    staging: Stages
    stages: tuple[Stage, ...]
    storing: int  # the first stage that stores, which counts the step; the last stage stores all smaller state
    numbers: tuple[Symbol, ...]  # after the runtime's own
    slots: tuple[Symbol, ...]  # after the runtime's own
    scratch: Mapping[Symbol, Guard]
    columns: Mapping[str, int]  # by the rule's name for the tensor
    widths: Mapping[Symbol, Width]  # see `narrowing.py`

    @property
    def method(self) -> Method:
        return self.variants.method

    @cached_property
    def host_numbers(self) -> frozenset[Symbol]:
        return host_numbers(self.method)

    @cached_property
    def from_bfloat16(self) -> frozenset[Symbol]:
        return from_bfloat16(self.method)

    def scratch_width(self, symbol: Symbol) -> Width | None:
        return self.widths.get(symbol) if self.method[symbol].level.domain is Domain.ELEMENTS else None

    @cached_property
    def reused(self) -> dict[Symbol, Symbol]:
        """For a narrow result of torch code, a narrow value whose scratch it takes, since nothing reads that again."""
        found: dict[Symbol, Symbol] = {}
        for index, stage in enumerate(self.stages):
            earlier = [sweep.block for each in self.stages[: index + 1] for sweep in each.sweeps]
            later = [sweep.block for each in self.stages[index + 1 :] for sweep in each.sweeps]
            needed = {read.symbol for block in (*later, *(s.torch for s in self.stages)) for read in block.reads}
            dead = (w.symbol for block in earlier for w in block.writes if w.width and w.symbol not in needed)
            results = (write.symbol for write in stage.torch.writes if write.width)
            found.update(zip(results, [symbol for symbol in dead if symbol not in found.values()], strict=False))
        return found

    @cached_property
    def tensor_names(self) -> dict[int, str]:
        """The rule's name for the tensor in each column."""
        return {GRADIENT_COLUMN: self.rule.gradient} | {column: name for name, column in self.columns.items()}

    @cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        return tuple(sweep for stage in self.stages for sweep in stage.sweeps)

    @cached_property
    def column_reductions(self) -> tuple[Access, ...]:
        """Each needs a vector of partial results per tile; these follow `scratch` in the table of offsets."""
        return tuple(access for sweep in self.sweeps for access in sweep.reductions if access.role is Role.COL)

    @cached_property
    def needs_axes(self) -> Guard:
        """Where a parameter cannot be treated as a flat list of elements."""
        guard = self.follows_rows
        for when in self.scratch.values():
            guard |= when
        for name in self.method.sizes:
            guard |= self.variants.mentioned.get(name, NEVER)
        return guard

    @cached_property
    def follows_rows(self) -> Guard:
        """Where not even the sweeps can treat it so."""
        guard = NEVER
        for symbol, when in self.scratch.items():
            guard |= NEVER if self.method[symbol].level.domain is Domain.ELEMENTS else when
        for state in self.rule.states:
            if state.kind in ("rows", "cols"):
                guard |= self.variants.mentioned.get(state.name, NEVER)
        return guard
