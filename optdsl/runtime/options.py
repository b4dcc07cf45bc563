"""The options that every rule has: those of a whole optimizer, and those of a parameter group."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from optdsl.runtime import torch_private
from optdsl.runtime.rule.description import Rule

BACKENDS = ("auto", "eager", "triton", "c")
ROUNDINGS = ("nearest", "stochastic", "kahan", "kahan8")
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined, unused-ignore]  # no tensor has it: it only names a format
STATE_DTYPES = (None, torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int8, INT4)
_DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in STATE_DTYPES}  # YAML reads None as text too

_PROCESS_GROUPS = ("process_group", "replica_group")

# The other options are only in the groups that set them, since a distributed checkpoint fails on a key that it lacks.
_IN_EVERY_GROUP = ("maximize", "state_dtype", "rounding", "rounding_seed")
# They say how an optimizer runs, not what it computes, so a checkpoint does not set them.
NOT_LOADED = (
    *("backend", "use_triton", "fused", "foreach", "capturable", "differentiable", "offload_state"),
    *("state_dtype", "rounding", "narrow_vectors", "chunks", "chunk_dim", "transposed", "max_grad_norm"),
    *("exact_products", "block_size"),
)


def _require_one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if isinstance(value, torch.Tensor) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but {name}={value!r}")


@dataclass(frozen=True)
class StateDtypes:
    """A `state_dtype` that differs from state to state. It describes a wrapper's tensors, and is never saved."""

    by_name: dict[str, torch.dtype]


class GroupOptions(NamedTuple):
    """The options that each parameter group may set for itself."""

    maximize: bool = False
    state_dtype: torch.dtype | StateDtypes | None = None
    rounding: str | None = None  # None is "stochastic", with float32 for the state that its noise would harm
    rounding_seed: int = 0
    narrow_vectors: bool = False
    chunks: Any = None
    chunk_dim: int = 0
    block_size: int | None = None
    transposed: bool = False
    exact_products: bool = False


GROUP_DEFAULTS: dict[str, Any] = GroupOptions()._asdict()


def take_group_defaults(hyperparameters: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `defaults`. The options of a group are taken out of `options`, the constructor's arguments."""
    defaults = dict(hyperparameters)
    for name, default in GROUP_DEFAULTS.items():
        if name not in defaults:
            value = options.pop(name, default)
            if name in _IN_EVERY_GROUP or value is not default:
                defaults[name] = value
    return defaults


def group_options(rule: Rule, group: Mapping[str, Any]) -> GroupOptions:
    own = rule.group_keys
    given = {name: value if name in own else group.get(name, value) for name, value in GROUP_DEFAULTS.items()}
    if isinstance(text := given["state_dtype"], str):
        given["state_dtype"] = _DTYPES_BY_NAME.get(text.removeprefix("torch."), text)
    if isinstance(given["rounding"], str) and given["rounding"] == "None":
        given["rounding"] = None
    return GroupOptions(**given)


def check_group_options(options: GroupOptions) -> GroupOptions:
    for name in ("maximize", "narrow_vectors", "transposed", "exact_products"):
        _require_one_of(name, getattr(options, name), (False, True))
    if isinstance(options.state_dtype, str):
        _require_one_of("state_dtype", options.state_dtype, tuple(_DTYPES_BY_NAME))
    elif not isinstance(options.state_dtype, StateDtypes):
        _require_one_of("state_dtype", options.state_dtype, STATE_DTYPES)
    _require_one_of("rounding", options.rounding, (None, *ROUNDINGS))
    if not isinstance(options.rounding_seed, numbers.Integral):
        raise ValueError(f"rounding_seed must be a whole number, but rounding_seed={options.rounding_seed!r}")
    chunks = options.chunks
    sizes = chunks if isinstance(chunks, Sequence) and chunks else [chunks]
    if not (
        chunks is None or (isinstance(chunks, str) and chunks == "each") or all(_is_whole(n) and n > 0 for n in sizes)
    ):
        raise ValueError(f"chunks must be a count from 1, a sequence of sizes, 'each' or None, but chunks={chunks!r}")
    if not _is_whole(options.chunk_dim):
        raise ValueError(f"chunk_dim must be a whole number, but chunk_dim={options.chunk_dim!r}")
    if options.block_size is not None and not (_is_whole(options.block_size) and options.block_size > 0):
        raise ValueError(f"block_size must be a whole number from 1 or None, but block_size={options.block_size!r}")
    return options


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_max_grad_norm(value: Any) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
        hint = " (YAML reads 1e-3 and None as strings: write 1.0e-3 and null)" if isinstance(value, str) else ""
        raise ValueError(f"max_grad_norm must be a positive number or None, but max_grad_norm={value!r}{hint}")


@dataclass(frozen=True)
class Options:
    """The options of a whole optimizer. Pickles name this class."""

    backend: str = "auto"
    use_triton: bool | None = None
    process_group: Any = None
    fused: bool | None = None
    foreach: bool | None = None
    capturable: bool = False
    differentiable: bool = False
    offload_state: bool = False
    replica_group: Any = None

    def __post_init__(self) -> None:
        _require_one_of("backend", self.backend, BACKENDS)
        for name in ("use_triton", "fused", "foreach", "capturable", "differentiable", "offload_state"):
            _require_one_of(name, getattr(self, name), (None, False, True))
        if self.backend != "auto" and self.use_triton not in (None, self.backend == "triton"):
            raise ValueError(f"backend={self.backend!r} contradicts use_triton={self.use_triton}")
        if self.differentiable:
            raise ValueError(
                "differentiable=True is not possible for a step that works in place; "
                "autograd passes through the functional form, `Rule.functional(...).step(...)`"
            )
        for name in _PROCESS_GROUPS:
            if (group := getattr(self, name)) is not None and not (
                dist.is_available() and isinstance(group, dist.ProcessGroup)
            ):
                raise ValueError(f"{name} must be a ProcessGroup or None, but {name}={group!r}")

    def __deepcopy__(self, memo: object) -> "Options":
        return self  # a process group cannot be copied, and nothing here changes

    def __getstate__(self) -> dict[str, Any]:
        """A process group is pickled as its name and ranks, by which it is found again."""
        groups = {name: group for name in _PROCESS_GROUPS if (group := getattr(self, name))}
        return vars(self) | {name: (g.group_name, dist.get_process_group_ranks(g)) for name, g in groups.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: _find_group(*state[name]) for name in _PROCESS_GROUPS if state.get(name)})


def _find_group(name: str, ranks: list[int]) -> Any:
    for group in torch_private.process_groups():
        if group.group_name == name and dist.get_process_group_ranks(group) == ranks:
            return group
    raise RuntimeError(
        f"the pickled optimizer has a process_group of the ranks {ranks}, which this process lacks: "
        "make the same groups first, or use state_dict() in place of pickle"
    )
