"""What the runtime knows of one parameter for as long as its tensors and its variant stay as they are."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import Parameter, UninitializedParameter

from optdsl.interface import Width
from optdsl.runtime.options import GroupOptions
from optdsl.runtime.params import dtensor, shapes, storage, strides, widths
from optdsl.runtime.params.chunks import Chunking
from optdsl.runtime.params.dtensor import Sharding
from optdsl.runtime.params.places import Place, Placing
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule.description import Domain, Rule, Values, Variant

_PARAMETER_DTYPES = (*storage.FLOAT_DTYPES, torch.complex64, torch.complex128)


class View(NamedTuple):
    """What a method makes of one shape: a parameter's, or that of a run of its chunks."""

    facts: Values
    variant: Variant  # for an unknown count
    sizes: dict[str, tuple[int, int]]  # the rows and cols of each matrix state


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
    wide_states: frozenset[str] = frozenset()  # in float32, although the parameter has 16 bits
    wave: int = 0  # which of the waves of `step/waves.py` it is stepped in
    shares_memory: bool = False  # it overlaps another member, so the order of their updates matters
    new: frozenset[str] = frozenset()  # state that the coming step creates
    # With chunks, the facts and the variant above are those of the first.
    chunking: Chunking | None = None
    placing: Placing = Placing()  # noqa: RUF009
    views: tuple[View, ...] = ()  # one for each run of chunks, or for the whole
    count_variants: tuple[Variant, ...] = ()  # each view's variant for a known count: see `step/counts.py`
    ranks: Any = None  # the process group among which its matrix state is shared out: see `params/owners.py`
    owner: int | None = None  # the one of those that holds it; with chunks, each place has its own
    addresses: dict[str, int] = field(default_factory=dict)  # of the matrix state that torch code may use in place
    is_offloaded: bool = False  # its large state is in host memory: see `params/host_memory.py`
    noise_offset: int = 0  # from `index` to a number that no parameter on another rank has
    # The rest is set only in a stand-in for a run of chunks, which `params/runs.py` makes.
    parent: "Member | None" = field(default=None, init=False)
    place: Place | None = field(default=None, init=False)
    ordinal: int = field(default=0, init=False)  # among its parameter's runs on this rank
    count: int = field(default=1, init=False)  # of its chunks
    state_starts: dict[str, int] = field(default_factory=dict, init=False)  # of its parts of the chunks' own state
    gaps: strides.Gaps = field(default=strides.Gaps(), init=False)

    def __post_init__(self) -> None:
        self.is_dormant = is_dormant(self.param)
        # A transposed member has the shapes and the sharding of the transpose, which is what the rule sees.
        self.is_transposed = self.rule.sees_axes and bool(self.options.transposed) and not self.is_dormant
        seen = self.oriented(self.param)
        self.shape: Shape = (0,) if isinstance(seen, UninitializedParameter) else tuple(seen.shape)
        self.dtype = seen.dtype
        self.device = seen.device
        self.sharding = None if self.is_dormant else Sharding.of(seen)
        self.local_shape: Shape = tuple(dtensor.local(seen).shape) if self.sharding else self.shape

    def __str__(self) -> str:
        return f"{self.label} of shape {self.stored_shape}"

    @property
    def whole(self) -> "Member":
        """The member of the whole parameter."""
        return self.parent or self

    @property
    def variants(self) -> tuple[Variant, ...]:
        """One for each run of chunks, or for the whole."""
        return self.count_variants or (tuple(view.variant for view in self.views) if self.chunking else (self.variant,))

    def oriented(self, value: Any) -> Any:
        """A tensor that is stored as the parameter is, as the rule sees it; or the other way round."""
        return value.mT if self.is_transposed and isinstance(value, torch.Tensor) and value.ndim > 1 else value

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.param.shape) if self.is_transposed else self.shape

    @property
    def local_param(self) -> torch.Tensor:
        """This rank's part of the parameter, as the rule sees it."""
        return self.oriented(dtensor.local(self.param))  # type: ignore[no-any-return]

    @property
    def label(self) -> str:
        return f"parameter {self.index if self.name is None else repr(self.name)}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def scalar_device(self) -> torch.device:
        return torch.device("cpu") if self.device.type == "mps" else self.device  # which has no float64

    @cached_property
    def widths(self) -> widths.Widths:
        real = storage.arithmetic_dtype(self.dtype)
        is_exact = real is torch.float64 or self.options.exact_products
        return widths.Widths(real, real) if is_exact else widths.widths_on(self.device, dtensor.is_sharded(self.param))

    def dtype_of(self, width: Width | None) -> torch.dtype:
        """The type in which it hands a value of this width from one stage to another."""
        return getattr(self.widths, width) if width else storage.arithmetic_dtype(self.dtype)

    @cached_property
    def first_element(self) -> int | None:
        """The index at which this rank's shard starts. A complex element counts as two, wherever they are numbered."""
        return self.sharding.first_element(self.real_shape) if self.sharding else 0

    @cached_property
    def transposition(self) -> tuple[int, int] | None:
        """The parameter's `strides.transposition`, if kernels can follow it. They number its elements in 32 bits."""
        if self.sharding or self.dtype.is_complex or self.numel >= 2**31 or self.local_param.is_contiguous():
            return None
        return strides.transposition(self.local_param)

    @property
    def real_shape(self) -> Shape:
        return (*self.shape, 2) if self.dtype.is_complex else self.shape

    @property
    def holds_matrices(self) -> bool:
        """Whether this rank has its matrix state. The others have an empty tensor of shape `(0, *shape)` there."""
        return self.owner is None or bool(self.owner == self.ranks.rank())

    def is_piecemeal(self, stored: Stored) -> bool:
        """Whether each rank keeps its share of this state in a plain tensor, which only a checkpoint puts together."""
        is_owned = self.ranks and not stored.is_swept and not (self.chunking and self.sharding)
        return stored.shape is not None and bool(is_owned or self.placing.is_uneven)

    @property
    def noise_index(self) -> int:
        """The number that makes this parameter's random numbers differ from those of others."""
        return self.index + self.noise_offset

    @property
    def identity(self) -> int:
        """The parameter's share of the key for stochastic rounding."""
        seed = int(self.options.rounding_seed)
        return ((seed ^ seed >> 32) * 0x2C1B3C6D + (self.noise_index + 1) * 0x297A2D39) & 0xFFFFFFFF

    def stored_state(self, name: str) -> Stored:
        options = self.options._replace(state_dtype=torch.float32) if name in self.wide_states else self.options
        if name in self.rule.matrix_states:
            own = self._matrix_shapes(name)
            shape = self.chunking.state_shape(own) if self.chunking else own[0]
            return storage.stored_matrix(self.rule, name, shape, self.dtype, options)
        stored = storage.stored_state(self.rule, name, self.shape, self.dtype, self.sharding, options)
        if self.chunking and stored.domain != "elements":
            return replace(stored, shape=self.chunking.state_shape(self.own_shapes(stored)))
        return stored

    def seen_shapes(self) -> list[Shape]:
        """What the rule takes for the parameter's shape, for each run of chunks or for the whole."""
        return list(map(self.chunking.chunk_shape, self.chunking.runs)) if self.chunking else [self.shape]

    def own_shapes(self, stored: Stored) -> list[Shape]:
        """The shape of state that is not elementwise, for each of `seen_shapes`."""
        if stored.domain == "matrix":
            return self._matrix_shapes(stored.name)
        viewed = (shapes.viewed(shape, self.rule.matrix_view) for shape in self.seen_shapes())
        return [shapes.domain_shape(shape, stored.domain) if stored.domain else () for shape in viewed]

    def _matrix_shapes(self, name: str) -> list[Shape]:
        viewed = (shapes.viewed(shape, self.rule.matrix_view) for shape in self.seen_shapes())
        return [(*shape[:-2], *view.sizes[name]) for shape, view in zip(viewed, self.views, strict=True)]

    def use_count_variants(self, variants: tuple[Variant, ...]) -> None:
        """Take the variants for a known count, if there are any."""
        self.count_variants, self.variant = variants, variants[0] if variants else self.variant

    def offloaded_keys(self, stored: Stored) -> Collection[str]:
        """Those of a state's keys that are in host memory. Scales, rows, columns and single numbers are small."""
        if not self.is_offloaded or stored.domain not in ("elements", "matrix"):
            return ()
        return (str(stored.key),) if stored.format.code else stored.keys.values()

    def stored_parameter(self) -> Stored:
        return storage.stored_parameter(self.rule, self.dtype, self.options)

    def sharding_of(self, domain: Domain | None) -> Sharding | None:
        if self.sharding is None or domain is None:
            return None
        return self.sharding.only(shapes.domain_dims(self.rule, len(self.shape), domain))

    def sharding_of_state(self, stored: Stored) -> Sharding | None:
        if stored.domain != "matrix" and stored.shape is None:
            return self.sharding_of(stored.domain)
        if self.sharding is None or self.chunking is None or self.placing.is_uneven:
            return None
        return self.sharding.only(()) if self.placing.is_gathered else self.sharding.along_first_axis()

    def local_gradient(self) -> Any:
        """This rank's part of the gradient, as it is stored."""
        if (gradient := self.param.grad) is None or not self.sharding:
            return gradient
        return self.oriented(self.sharding.part_of(self.oriented(gradient)))


def is_dormant(param: torch.Tensor) -> bool:
    """Whether a parameter cannot be stepped: it is a quantised weight, or its lazy module has not run yet."""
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
