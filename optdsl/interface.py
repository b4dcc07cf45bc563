"""What the compiler and the runtime agree on. It imports neither, nor torch."""

from dataclasses import dataclass
from typing import Literal

# A built package names the version that it was written for, and every later runtime must still run it.
RUNTIME_INTERFACE = 1

# Keyword arguments that every generated constructor has: name, annotation and default, as source text.
OPTIONS = {
    "use_triton": ("bool | None", "None"),
    "backend": ("str", '"auto"'),
    "maximize": ("bool", "False"),
    "max_grad_norm": ("float | None", "None"),
    "state_dtype": ("torch.dtype | None", "None"),
    "rounding": ("str", '"nearest"'),
    "process_group": ("torch.distributed.ProcessGroup | None", "None"),
    "fused": ("bool | None", "None"),
    "foreach": ("bool | None", "None"),
    "capturable": ("bool", "False"),
    "differentiable": ("bool", "False"),
}

# Keys of a parameter group that belong to torch or to the runtime.
RESERVED_GROUP_KEYS = ("params", "param_names", "optdsl", "rounding_seed", "train_mode", "shared_started")

# Endings of the checkpoint keys that storage formats add beside a state's own.
CODE_SUFFIXES = {"signed": "_int8", "nonnegative": "_uint8", "quadratic": "_wide8"}
SCALE_SUFFIX = "_scales"
REMAINDER_SUFFIX = "_remainder"
PARAMETER_REMAINDER = "param_remainder"

# The first entries of a kernel's `numbers` and of each parameter's `slots` belong to the runtime.
RUNTIME_NUMBERS = ("gradient_factor", "skip")
RUNTIME_SLOTS = ("gradient_squares",)

StateKind = Literal["elements", "weights", "rows", "cols", "scalar", "shared"]
Code = Literal["signed", "nonnegative", "quadratic"]
ValueKind = Literal["number", "bool", "string", "none", "tuple"]


@dataclass(frozen=True)
class Question:
    """Something that a rule asks of a hyperparameter, or of the item at `path` in it. Asking never fails."""

    hyperparameter: str
    path: tuple[int, ...] = ()
    asks: Literal["number", "truth", "length", "is", "equals"] = "number"
    argument: str = ""  # the ValueKind for "is", the string for "equals"


@dataclass(frozen=True)
class Fact:
    """A number that follows from a parameter's shape or dtype."""

    name: Literal["ndim", "numel", "shape", "lead", "rows", "cols", "eps", "tiny", "max", "min"]
    axis: int = 0  # for "shape"
