"""What the runtime knows of one parameter for as long as its tensors and its variant stay as they are."""

import copy
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.nn.parameter import Parameter, UninitializedParameter

from optdsl.runtime.options import GroupOptions
from optdsl.runtime.params import dtensor, shapes, storage
from optdsl.runtime.params.chunks import Chunking
from optdsl.runtime.params.dtensor import Sharding
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule.description import Domain, Rule, Values, Variant

_PARAMETER_DTYPES = (*storage.FLOAT_DTYPES, torch.complex64, torch.complex128)


@dataclass(eq=False)
class Member:
    """One parameter of an optimizer, with its place, its variant and the forms in which it and its state are stored."""

    rule: Rule
    param: torch.Tensor
    index: int  # among all of the optimizer's parameters
    group: int
    name: str | None
    options: GroupOptions
    facts: Values = field(default_factory=dict)
    variant: Variant = None
    stored: tuple[Stored, ...] = ()  # the parameter, then the state of this variant
    wave: int = 0  # see `step/waves.py`
    shares_memory: bool = False  # with another member, so that the order of their updates matters
    new: frozenset[str] = frozenset()  # state that the coming step creates
    # With chunks, the facts and the variant above are those of the first.
    chunking: Chunking | None = None
    run_facts: tuple[tuple[Values, Variant], ...] = ()  # for each run of chunks
    count: int = 1  # how many parameters it stands for: more than one only in what `runs` returns

    def __post_init__(self) -> None:
        self.is_dormant = is_dormant(self.param)
        self.shape: Shape = (0,) if isinstance(self.param, UninitializedParameter) else tuple(self.param.shape)
        self.dtype = self.param.dtype
        self.device = self.param.device
        self.sharding = None if self.is_dormant else Sharding.of(self.param)
        self.local_shape: Shape = tuple(dtensor.local(self.param).shape) if self.sharding else self.shape

    def __str__(self) -> str:
        return f"parameter {self.index if self.name is None else repr(self.name)} of shape {self.shape}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def scalar_device(self) -> torch.device:
        return torch.device("cpu") if self.device.type == "mps" else self.device  # which has no float64

    @cached_property
    def first_element(self) -> int | None:
        return self.sharding.first_element(self.shape) if self.sharding else 0

    @property
    def identity(self) -> int:
        """The parameter's share of the key for stochastic rounding."""
        seed = int(self.options.rounding_seed)
        return ((seed ^ seed >> 32) * 0x2C1B3C6D + (self.index + 1) * 0x297A2D39) & 0xFFFFFFFF

    def stored_state(self, name: str) -> Stored:
        stored = storage.stored_state(self.rule, name, self.shape, self.dtype, self.sharding, self.options)
        if self.chunking and stored.domain != "elements":
            return replace(stored, shape=self.chunking.state_shape(self.rule, stored.domain))
        return stored

    @cached_property
    def local_chunking(self) -> Chunking | None:
        """The chunks that this rank can step by itself. A total needs each chunk's share on every rank."""
        if self.chunking is None or self.sharding is None:
            return self.chunking
        has_totals = self.sharding.shard_count > 1 and any(method.totals for method in self.rule.methods)
        return None if has_totals else self.chunking.of_shard(self.sharding, self.local_shape)

    @property
    def gathers_chunks(self) -> bool:
        """Whether every rank must gather the parameter, step all its chunks, and keep its own part."""
        return self.chunking is not None and self.local_chunking is None

    def runs(self) -> list["Member"]:
        """A member for each run of chunks, as if its first chunk were a parameter. Without chunks, itself."""
        if (chunking := self.local_chunking or self.chunking) is None:
            return [self]
        runs, inner = [], math.prod(chunking.shape[chunking.dim + 1 :])
        for run, (facts, variant) in zip(chunking.runs, self.run_facts, strict=True):
            runs.append(one := copy.copy(self))
            one.shape = one.local_shape = chunking.chunk_shape(run)
            one.facts, one.variant, one.count = facts, variant, run.count
            one.stored = tuple(replace(stored, shape=None) for stored in self.stored)
            one.first_element = (self.first_element or 0) + run.start * inner
            one.sharding = one.chunking = one.local_chunking = None
        return runs

    def stored_parameter(self) -> Stored:
        return storage.stored_parameter(self.rule, self.dtype, self.options)

    def sharding_of(self, domain: Domain | None) -> Sharding | None:
        if self.sharding is None or domain is None:
            return None
        return self.sharding.only(shapes.domain_dims(self.rule, len(self.shape), domain))

    def sharding_of_state(self, stored: Stored) -> Sharding | None:
        if self.sharding is None or stored.shape is None:
            return self.sharding_of(stored.domain)
        return self.sharding.only(()) if self.gathers_chunks else self.sharding.along_first_axis()

    def local_gradient(self) -> Any:
        gradient = self.param.grad
        return self.sharding.part_of(gradient) if self.sharding and gradient is not None else gradient


def is_dormant(param: torch.Tensor) -> bool:
    """`model.parameters()` has some that cannot be stepped: a lazy module's until it runs, and quantised weights."""
    if param.dtype.itemsize == 1:
        return isinstance(param, Parameter) and not param.requires_grad and param.grad is None
    return isinstance(param, UninitializedParameter)


def check_parameter(member: Member, needs_axes: bool) -> None:
    param, sharding = member.param, member.sharding
    is_flattened = member.rule.matrix_view and param.ndim > 2 and not member.chunking
    if param.layout is not torch.strided or param.is_nested:
        fault = "is sparse or nested; only dense tensors can be optimized"
    elif param.dtype not in _PARAMETER_DTYPES:
        fault = f"has dtype {param.dtype}; only float16, bfloat16, float32, float64 and complex can be optimized"
    elif param.is_complex() and (needs_axes or member.rule.matrix_view):
        fault = "is complex, and this rule works on real rows and columns"
    elif sharding and sharding.is_partial:
        fault = "is a DTensor with a Partial placement, which holds no values of its own"
    elif is_flattened and sharding and sharding.mesh_dims(range(1, param.ndim)):
        fault = "is sharded along an axis that this rule flattens; shard it along its first"
    else:
        return
    raise ValueError(f"{member.rule.name}: {member} {fault}")
