"""What the step asks of a back end, for one bucket of parameters."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import torch

from optdsl.runtime.description import Method, Rule, Values, Variant
from optdsl.runtime.members import Member
from optdsl.runtime.storage import Format

GRADIENT_SQUARES = "gradient squares"  # the key of each parameter's share of the gradient norm
GRADIENT_COLUMN, STEP_COLUMN = 2, 3

Columns = dict[int, list[torch.Tensor]]  # each member's local tensor, by column of the table of pointers


@dataclass(frozen=True)
class Work:
    """What the members of a bucket have in common. A kernel is compiled for one of these."""

    rule: Rule
    method: Method
    variant: Variant
    device: torch.device
    formats: tuple[tuple[int, Format], ...]  # by column
    in_rows: bool  # sweeps follow rows; otherwise a parameter is a flat list of elements


@dataclass
class Inputs:
    """What changes from step to step."""

    columns: Columns
    gradient_pointers: "array[int]"
    values: Values
    skip: torch.Tensor | None = None  # GradScaler's `found_inf`, for a runner that obeys it without waiting
    gradient_factor: torch.Tensor | float = 1.0
    totals: Values = field(default_factory=dict)

    @cached_property
    def has_tensors(self) -> bool:
        return any(isinstance(value, torch.Tensor) for value in self.values.values())


def as_float64(value: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(device).double()
    return torch.full((), value, dtype=torch.float64, device=device)


class Runner(ABC):
    backend: ClassVar[str]
    obeys_skip: ClassVar[bool] = False

    def __init__(self, work: Work, members: list[Member]) -> None:
        self.work = work
        self.members = members

    @abstractmethod
    def start(self, inputs: Inputs) -> None: ...

    @abstractmethod
    def measure_gradients(self) -> None:
        """Leave the sum of squares of each member's gradient, before any factor, under `GRADIENT_SQUARES`."""

    @abstractmethod
    def run_stage(self, index: int) -> None:
        """Reads the gradient factor and the totals from the inputs as they are by then."""

    @abstractmethod
    def run_alone(self) -> None:
        """Every stage, for members that need nothing of other parameters or ranks."""

    @abstractmethod
    def read(self, position: int, key: str) -> torch.Tensor | float:
        """What a stage handed over for one member, or an input of the rule."""

    @abstractmethod
    def write(self, items: list[tuple[int, str, torch.Tensor]]) -> None: ...

    @abstractmethod
    def total(self, key: str) -> torch.Tensor:
        """The sum of a scalar over the members."""

    @abstractmethod
    def finish(self) -> None:
        """Let go of the step's tensors. State that was new is so no longer."""
