"""The Rule: what a spec means, as single-assignment statements over opaque SymPy nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sympy import Symbol

from optdsl.compiler.diagnostics import Span
from optdsl.compiler.levels import Level
from optdsl.compiler.operations import IDENTITY, TRANSPOSE, Operation
from optdsl.interface import StateKind, ValueKind


@dataclass(frozen=True, order=True)
class Origin:
    """A statement of the rule's own body, as its author wrote it. Of an `if` or a `for`, only the head."""

    line: int
    column: int
    text: str


@dataclass(frozen=True)
class Call:
    """The function that returned a value, and its first argument if that is a value too."""

    function: str
    subject: Symbol | None
    is_helper: bool


@dataclass(frozen=True)
class Statement:
    """`symbol = expr`, where `expr` is one operation on earlier symbols."""

    symbol: Symbol
    expr: Any
    level: Level
    span: Span
    is_condition: bool = False
    detail: Any = None
    name: str | None = None  # the author's
    hint: str | None = None  # the author's name for a choice that became a number only where it was used
    call: Call | None = None
    helper: str | None = None  # the innermost one whose body computes it
    origin: Origin | None = None  # where it was named, or else computed; for a helper's value, the call
    is_discrete: bool = False  # it follows from flags, strings, None and the parameter's rank alone
    is_foreseeable: bool = False  # it follows from the count, `is_new` and what the host knows anyway
    loops: tuple[Symbol, ...] = ()  # indices of the open loops that it depends on, outermost first

    @cached_property
    def op(self) -> Operation:
        operation: Operation = self.expr.operation
        return operation

    @cached_property
    def args(self) -> tuple[Symbol, ...]:
        return tuple(self.expr.args)


@dataclass(frozen=True)
class State:
    name: str
    kind: StateKind  # for `Inferred` state, "matrix" until its shape is known
    span: Span
    per_group: bool = False  # of the kind "shared": each group has a value of its own
    is_given: bool = False  # the program sets it


@dataclass(frozen=True)
class Hyperparameter:
    name: str
    kinds: tuple[ValueKind, ...]  # what it may be
    annotation: str  # for the generated signature
    has_default: bool
    default: Any
    span: Span


@dataclass(frozen=True)
class Check:
    """A condition on hyperparameters and shapes that must hold."""

    condition: Symbol
    text: str
    span: Span
    is_assertion: bool  # the author's; the others say that a value is what the rule uses it as


@dataclass(frozen=True)
class Assignment:
    """A name that the author gave a value, whether or not the value survives."""

    name: str
    span: Span
    in_helper: bool
    is_read: bool


@dataclass(frozen=True)
class Method:
    """One function over a rule's state: `step`, or a further one such as `eval`."""

    name: str
    docstring: str
    source: str  # without the docstring
    span: Span
    takes_gradient: bool
    statements: tuple[Statement, ...]
    inputs: Mapping[str, Symbol]  # the parameter and the state as they come in, by the rule's names
    results: Mapping[str, Symbol]  # the same, at the end
    checks: tuple[Check, ...]
    assignments: tuple[Assignment, ...]
    sizes: Mapping[str, tuple[Symbol, Symbol]] = field(default_factory=dict)  # rows and cols of each matrix state

    @cached_property
    def definitions(self) -> Mapping[Symbol, Statement]:
        return {statement.symbol: statement for statement in self.statements}

    def __getitem__(self, symbol: Symbol) -> Statement:
        return self.definitions[symbol]

    def are_transposes(self, y: Symbol, z: Symbol) -> bool:
        """Whether one is the other's transpose, so that their product is a Gram matrix."""
        return any(self[a].op is TRANSPOSE and self[a].args == (b,) for a, b in ((y, z), (z, y)))

    def ancestors(self, *roots: Symbol) -> list[Statement]:
        """The statements that `roots` are computed from, themselves included, in order."""
        needed, pending = set(roots), list(roots)
        while pending:
            found = set(self[pending.pop()].args) - needed
            needed |= found
            pending += found
        return [self[symbol] for symbol in sorted(needed, key=self.positions.__getitem__)]

    @cached_property
    def positions(self) -> Mapping[Symbol, int]:
        return {statement.symbol: position for position, statement in enumerate(self.statements)}


@dataclass(frozen=True)
class Rule:
    name: str  # of its class
    title: str  # in checkpoints and messages: its name, or for a modifier with its bases, that expression
    place: Span  # where it got its name
    spec: str  # a text that defines it, with all that it uses
    parameter: str
    gradient: str
    matrix_view: bool
    states: tuple[State, ...]
    hyperparameters: tuple[Hyperparameter, ...]
    positional_options: tuple[str, ...]
    methods: tuple[Method, ...]  # `step` first
    sparse_unless: tuple[str, ...] | None = None  # None: gradients must be dense
    base: "Rule | None" = None  # under modifiers, the innermost first base

    @property
    def step(self) -> Method:
        return self.methods[0]

    @property
    def draws(self) -> bool:
        """Whether it takes random numbers."""
        return any(statement.op is IDENTITY for method in self.methods for statement in method.statements)
