"""What a step asks of a back end, for one bucket of parameters."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch

from optdsl.runtime.backend.products import Kernel
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.storage import Format
from optdsl.runtime.params.widths import Widths
from optdsl.runtime.rule.description import Method, Rule, TorchCode, Values, Variant
from optdsl.runtime.rule.hyperparameters import Answers

GRADIENT_SQUARES = "gradient squares"  # the key of each parameter's share of the gradient norm

Call = Callable[[], object]  # an entry of a step's list, with its arguments bound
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
    widths: Widths

    @property
    def scratch_formats(self) -> dict[str, Format]:
        """The formats of narrow scratch, by their names in a kernel."""
        return {f"FORMAT_{name.upper()}": Format(dtype) for name, dtype in self.widths._asdict().items()}

    @property
    def may_flatten(self) -> bool:
        """Whether flat sweeps may take matrices of one element. Tensors with codes or gaps must be swept by rows."""
        return self.method.needs_axes(self.variant) and not any(form.code or form.has_gaps for _, form in self.formats)

    def tiled_shape(self, member: Member) -> Shape:
        """The shape whose rows a sweep follows. If it follows memory, gaps must fall between those."""
        return (
            member.transposition[::-1]
            if member.gaps.gap and member.transposition and self.follows_memory(member)
            else member.local_shape
        )

    def follows_memory(self, member: Member) -> bool:
        """Whether the member lies transposed, and is swept as it lies. Its scratch then lies so too."""
        return member.transposition is not None and self.formats[0][1].order != "gathered"


@dataclass
class Inputs:
    """The numbers of the current step. All runners of a prepared step read one such object, which each step updates."""

    answers: Answers  # the hyperparameters of every group
    shared: Values = field(default_factory=dict)  # the loss, Shared state and PerGroup state
    gradient_factor: torch.Tensor | float = 1.0
    skip: torch.Tensor | None = None  # GradScaler's `found_inf`, for a runner that obeys it without waiting
    before_storing: Call = lambda: None  # to call before each write to a weight or to state
    replica_group: Any = None  # ranks that take this very step, and share its products out


class StageRunner(ABC):
    """Runs a method's stages for some members of one variant. `bind_stages` puts its calls in order."""

    members: list[Member]
    variant: Variant

    @property
    def variants(self) -> Iterable[Variant]:
        """Those of a member's chunks, which only eager takes together if they differ."""
        return self.members[0].variants

    @abstractmethod
    def bind_stage(self, index: int, totals: Values) -> list[Call]:
        """The calls that run a stage's scalar program, sweeps and combines. `totals` will hold the earlier totals."""

    @abstractmethod
    def bind_torch_code(self, code: TorchCode) -> list[Call]:
        """The calls that run the code which follows a stage, for members that are whole on this rank."""

    @abstractmethod
    def read(self, position: int, key: str) -> Any:
        """What a stage handed over for one member, or an input of the rule."""

    @abstractmethod
    def write(self, items: list[tuple[int, str, Any]]) -> None:
        """Hand values to the next stage, each with its member's position and its key."""

    @abstractmethod
    def total(self, key: str, group: int | None = None) -> torch.Tensor | float:
        """The sum of a scalar over the members, or over those in one of their groups."""

    @cached_property
    def groups(self) -> set[int]:
        return {member.group for member in self.members}


class Runner(StageRunner):
    """Updates one bucket in place, step after step. Each back end has a subclass."""

    obeys_skip: ClassVar[bool] = False
    product_kernel: Kernel | None = None
    runs: list[Member]  # `read` and `write` go by the positions among these, except for `GRADIENT_SQUARES`

    def __init__(self, work: Work, members: list[Member], inputs: Inputs) -> None:
        self.work, self.members, self.variant, self.inputs = work, members, work.variant, inputs

    @abstractmethod
    def start(self, columns: Columns, gradient_pointers: "array[int]") -> None:
        """Take a step's tensors."""

    @abstractmethod
    def measure_gradients(self) -> None:
        """Leave the sum of squares of each member's gradient, before any factor, under `GRADIENT_SQUARES`."""

    @abstractmethod
    def write_numbers(self) -> None:
        """Take the step's numbers from `inputs`. It comes before the first stage."""

    @abstractmethod
    def finish(self) -> None:
        """Drop every reference to the step's tensors."""


@dataclass(frozen=True)
class Backend:
    """A back end that is ready for one kind of work, with its kernels loaded if it has any."""

    name: str
    make_runner: Callable[[Work, list[Member], Inputs], Runner]
    flat_block: int = 0  # the elements of a block, where a parameter is a flat list
    # The pieces of compiled code that a parameter of some shape runs. Each is checked before its first use.
    parts_for: Callable[[Shape], frozenset[Any]] = lambda shape: frozenset()


def as_float64(value: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(device).double()
    return torch.full((), value, dtype=torch.float64, device=device)
