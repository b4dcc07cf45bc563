"""A value's level: what it varies with, and its last two axes if it is a tensor."""

from dataclasses import dataclass
from enum import Enum, Flag, auto

from sympy import Symbol

from optdsl.compiler.diagnostics import FaultError
from optdsl.compiler.problems import Problem


class Varies(Flag):
    NOTHING = 0
    GROUP = auto()  # hyperparameters
    SHAPE = auto()  # the parameter's shape and dtype
    MODEL = auto()  # totals and shared state
    PARAMETER = auto()  # the step count, scalar state, reductions
    POSITION = auto()  # the place in the parameter: its leading axes, and `Level.rows` and `Level.cols`


class Axis(Enum):
    ONE = "1"
    ROWS = "rows"
    COLS = "cols"


@dataclass(frozen=True)
class Either:
    """An axis of a matrix that is transposed for some parameters only."""

    condition: Symbol
    if_true: "Extent"
    if_false: "Extent"


Extent = Axis | Either


class Domain(Enum):
    """The shapes that a sweep can run over. Each may read the ones before it."""

    LEAD = (Axis.ONE, Axis.ONE)
    ROWS = (Axis.ROWS, Axis.ONE)
    COLS = (Axis.ONE, Axis.COLS)
    ELEMENTS = (Axis.ROWS, Axis.COLS)


_DOMAINS: dict[tuple[Extent, Extent], Domain] = {domain.value: domain for domain in Domain}


@dataclass(frozen=True)
class Level:
    varies: Varies = Varies.NOTHING
    rows: Extent = Axis.ONE
    cols: Extent = Axis.ONE

    @property
    def is_tensor(self) -> bool:
        return Varies.POSITION in self.varies

    @property
    def is_host(self) -> bool:
        """Whether the value is known without looking at a tensor's contents."""
        return self.varies in Varies.GROUP | Varies.SHAPE

    @property
    def domain(self) -> Domain | None:
        """`None` for scalars, and for matrices that do not line up with the parameter."""
        return _DOMAINS.get((self.rows, self.cols)) if self.is_tensor else None

    def describe(self) -> str:
        if self.is_tensor:
            names = {Domain.ELEMENTS: "element", Domain.ROWS: "row", Domain.COLS: "column", Domain.LEAD: "matrix"}
            return f"a value per {names[self.domain]}" if self.domain else f"a matrix of shape {self.shape()}"
        if self.varies & (Varies.PARAMETER | Varies.SHAPE):
            return "a value per parameter"
        return "a value of the whole model" if Varies.MODEL in self.varies else "a hyperparameter"

    def shape(self) -> str:
        rows, cols = (e.value if isinstance(e, Axis) else "rows or cols" for e in (self.rows, self.cols))
        return f"({rows}, {cols})"


CONSTANT = Level()
PER_GROUP = Level(Varies.GROUP)
PER_SHAPE = Level(Varies.SHAPE)
PER_MODEL = Level(Varies.MODEL)
PER_PARAMETER = Level(Varies.PARAMETER)


def over(domain: Domain) -> Level:
    return Level(Varies.PARAMETER | Varies.POSITION, *domain.value)


def broadcast(left: Level, right: Level) -> Level:
    """The level of an elementwise result."""
    extents = []
    for a, b in ((left.rows, right.rows), (left.cols, right.cols)):
        if Axis.ONE not in (a, b) and a != b:
            raise FaultError(Problem.SHAPES, left=left.shape(), right=right.shape())
        extents.append(b if a is Axis.ONE else a)
    return Level(left.varies | right.varies, *extents)


def given(extent: Extent, condition: Symbol, value: bool) -> Extent:
    """`extent` for the parameters where `condition` has this value."""
    if isinstance(extent, Axis):
        return extent
    if extent.condition == condition:
        return extent.if_true if value else extent.if_false
    if_true, if_false = given(extent.if_true, condition, value), given(extent.if_false, condition, value)
    return if_true if if_true == if_false else Either(extent.condition, if_true, if_false)


def either(condition: Symbol, left: Level, right: Level) -> Level:
    """The level of a choice that is made per parameter, where one side may be transposed."""
    extents: list[Extent] = []
    for a, b in ((left.rows, right.rows), (left.cols, right.cols)):
        if Axis.ONE in (a, b):
            extents.append(b if a is Axis.ONE else a)
        else:
            a, b = given(a, condition, True), given(b, condition, False)
            extents.append(a if a == b else Either(condition, a, b))
    return Level(left.varies | right.varies, *extents)
