"""What the compiler and the runtime agree on. It imports neither, nor torch."""

import math
from dataclasses import dataclass
from typing import Any, Literal

# A built package names the version that it was written for, and every later runtime must still run it.
RUNTIME_INTERFACE = 2

# Keyword arguments that every generated constructor has: name, annotation and default, as source text.
OPTIONS = {
    "use_triton": ("bool | None", "None"),
    "backend": ("str", '"auto"'),
    "maximize": ("bool", "False"),
    "max_grad_norm": ("float | None", "None"),
    "state_dtype": ("torch.dtype | str | None", "None"),
    "rounding": ("str", '"nearest"'),
    "rounding_seed": ("int", "0"),
    "narrow_vectors": ("bool", "False"),
    "chunks": ("int | str | runtime.Items | None", "None"),
    "chunk_dim": ("int", "0"),
    "process_group": ("torch.distributed.ProcessGroup | None", "None"),
    "fused": ("bool | None", "None"),
    "foreach": ("bool | None", "None"),
    "capturable": ("bool", "False"),
    "differentiable": ("bool", "False"),
}

# Options that came after the first release. A spec may have Shared state of such a name, which then wins.
LATER_OPTIONS = {"narrow_vectors", "chunks", "chunk_dim"}

# Keys of a parameter group that belong to torch or to the runtime.
RESERVED_GROUP_KEYS = ("params", "param_names", "optdsl", "rounding_seed", "train_mode", "shared_started")

# Endings of the checkpoint keys that storage formats add beside a state's own.
CODE_SUFFIXES = {"signed": "_int8", "nonnegative": "_uint8", "quadratic": "_wide8"}
SCALE_SUFFIX = "_scales"
REMAINDER_SUFFIX = "_remainder"
PARAMETER_REMAINDER = "param_remainder"

# The table of pointers has these columns, then a pair for each state that is not Shared: its data, and the
# scales or the remainder that its storage format may add. The parameter's remainder is column 1.
PARAMETER_COLUMN, GRADIENT_COLUMN, STEP_COLUMN, FIRST_STATE_COLUMN = 0, 2, 3, 4

# The first entries of a kernel's `numbers` and of each parameter's `slots` belong to the runtime.
RUNTIME_NUMBERS = ("gradient_factor", "skip")
RUNTIME_SLOTS = ("gradient_squares",)

# The key of a parameter's count among the values that time a variant. It is no identifier, so no spec has it.
COUNT = "step count"

# The numbers that key a random draw are below this prime, so that float32 holds them exactly.
DRAW_KEYS = 16_777_213

# "matrix": `Inferred` state that does not line up with the parameter. Only torch code reads and writes it.
StateKind = Literal["elements", "weights", "rows", "cols", "scalar", "shared", "matrix"]
Code = Literal["signed", "nonnegative", "quadratic"]
ValueKind = Literal["number", "bool", "string", "none", "tuple"]

_KINDS: dict[type, ValueKind] = {bool: "bool", str: "string", tuple: "tuple", type(None): "none"}


def kind_of(value: object) -> ValueKind:
    return _KINDS.get(type(value), "number")


def state_column(position: int) -> int:
    """The column of the state that is at `position` among those that are not Shared."""
    return FIRST_STATE_COLUMN + 2 * position


@dataclass(frozen=True)
class Question:
    """Something that a rule asks of a hyperparameter, or of the item at `path` in it. Asking never fails."""

    hyperparameter: str
    path: tuple[int, ...] = ()
    asks: Literal["number", "truth", "length", "is", "equals"] = "number"
    argument: str = ""  # the ValueKind for "is", the string for "equals"

    def answer(self, value: Any) -> Any:
        """A float or a bool; but a number that is a tensor stays one."""
        for index in self.path:
            if not (isinstance(value, tuple) and -len(value) <= index < len(value)):
                return math.nan if self.asks in ("number", "length") else False
            value = value[index]
        match self.asks:
            case "number":
                return float(value) if isinstance(value, int) else value if kind_of(value) == "number" else math.nan
            case "truth":
                return bool(value)
            case "length":
                return float(len(value)) if isinstance(value, tuple) else math.nan
            case "is":
                return kind_of(value) == self.argument
        return isinstance(value, str) and value == self.argument


@dataclass(frozen=True)
class Fact:
    """A number that follows from a parameter's shape or dtype."""

    name: Literal["ndim", "numel", "shape", "lead", "rows", "cols", "eps", "tiny", "max", "min"]
    axis: int = 0  # for "shape"
    state: str = ""  # for a limit: the state whose storage it is of, if not the parameter's


@dataclass(frozen=True)
class Carry:
    """How a method carries a state's old value into its new one."""

    # The factors that the old value may be multiplied by: the key of a hyperparameter, a constant, or None if unknown.
    decays: tuple[str | float | None, ...] = ()
    is_extreme: bool = False  # a running maximum or minimum that does not decay
