"""What a step asks of a back end, for one bucket of parameters."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch

from optdsl.runtime.params.member import Member
from optdsl.runtime.params.storage import Format
from optdsl.runtime.rule.description import Method, Rule, TorchCode, Values, Variant
from optdsl.runtime.rule.hyperparameters import Answers

GRADIENT_SQUARES = "gradient squares"  # the key of each parameter's share of the gradient norm

Columns = dict[int, list[torch.Tensor]]  # each member's local tensor, by column of the table of pointers


class UnavailableError(Exception):
    """A back end cannot run here. The message is the reason."""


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
    """What a runner is given for one step."""

    columns: Columns
    gradient_pointers: "array[int]"
    answers: Answers  # the hyperparameters of every group
    shared: Values = field(default_factory=dict)  # the rule's Shared state
    gradient_factor: torch.Tensor | float = 1.0
    skip: torch.Tensor | None = None  # GradScaler's `found_inf`, for a runner that obeys it without waiting
    before_storing: Callable[[], None] = lambda: None  # to call before each write to a weight or to state


class StageRunner(ABC):
    """Runs a method's stages, one at a time, for some members of one variant. `run_stages` drives it."""

    members: list[Member]
    variant: Variant

    @abstractmethod
    def run_stage(self, index: int, totals: Values) -> None:
        """Run a stage's scalar program, sweeps and combines. `totals` are those of the stages before it."""

    @abstractmethod
    def run_torch_code(self, code: TorchCode) -> None:
        """Run the code that follows a stage, for members that are whole on this rank."""

    @abstractmethod
    def read(self, position: int, key: str) -> Any:
        """What a stage handed over for one member, or an input of the rule."""

    @abstractmethod
    def write(self, items: list[tuple[int, str, Any]]) -> None:
        """Hand values to the next stage, each with its member's position and its key."""

    @abstractmethod
    def total(self, key: str) -> torch.Tensor | float:
        """The sum of a scalar over the members."""


class Runner(StageRunner):
    """Updates one bucket in place, step after step. Each back end has a subclass."""

    backend: ClassVar[str]
    obeys_skip: ClassVar[bool] = False

    def __init__(self, work: Work, members: list[Member]) -> None:
        self.work, self.members, self.variant = work, members, work.variant

    def start(self, inputs: Inputs) -> None:
        """Take a step's inputs. Their gradient factor and `skip` may still change until the first stage."""
        self.inputs = inputs

    @abstractmethod
    def measure_gradients(self) -> None:
        """Leave the sum of squares of each member's gradient, before any factor, under `GRADIENT_SQUARES`."""

    def finish(self) -> None:
        """Let go of the step's tensors."""
        del self.inputs


class RunnerMaker(Protocol):
    """A back end that is ready for one kind of work, with its kernel loaded if it has one."""

    @property
    def backend(self) -> str: ...

    def __call__(self, work: Work, members: list[Member]) -> Runner: ...


def as_float64(value: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(device).double()
    return torch.full((), value, dtype=torch.float64, device=device)
