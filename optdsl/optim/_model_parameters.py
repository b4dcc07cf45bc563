"""Lists a model's parameters, and tells from the modules that hold them what each one is."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# A "table" is an embedding, an "output" is part of the output layer, and a "stack" has a matrix at each first index.
# A parameter that modules share has the first of its kinds.
Kind = Literal["vector", "table", "output", "stack", "matrix"]

# The attributes under which torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_NORMS = (nn.LayerNorm, nn.RMSNorm)  # their weights may have several axes


@dataclass(frozen=True)
class ModelParameter:
    """One parameter of a model, however many modules share it."""

    param: nn.Parameter
    names: tuple[str, ...]  # each that it goes by. The first is the one that it has in the model without wrappers.
    kind: Kind
    decays: bool


class _Place(NamedTuple):
    """Where a parameter is registered."""

    param: nn.Parameter
    path: tuple[nn.Module, ...]  # from the model down to the module that has it
    keys: tuple[str, ...]  # the attribute that leads on from each of those

    def name(self, start: int = 0) -> str:
        """Its name in `path[start]`, less what wrappers add."""
        steps = zip(self.path[start:], self.keys[start:], strict=True)
        parallel = (DataParallel, DistributedDataParallel)
        return ".".join(key for module, key in steps if key not in _WRAPPED and not isinstance(module, parallel))

    @property
    def layer(self) -> Any:
        """The module that it acts for: a parametrization, a container or a PEFT adapter stands for another."""
        if (adapter := self.adapter) is not None:
            return adapter.get_base_layer()
        holders = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList)
        return next((module for module in reversed(self.path) if not isinstance(module, holders)), self.path[-1])

    @property
    def adapter(self) -> Any:
        return next((module for module in self.path if _has_method(module, "get_base_layer")), None)


def model_parameters(model: nn.Module) -> list[ModelParameter]:
    """In the order of `model.parameters()`, frozen ones too."""
    places = list(_places((model,), ()))
    by_parameter = defaultdict(list)
    for place in places:
        _require_shape(place)
        by_parameter[id(place.param)].append(place)
    outputs = _declared_outputs(model) or _last_linear(places)
    exempt = {module: _exempt(module) for module in model.modules() if _has_method(module, "no_weight_decay")}
    listed = []
    for shared in by_parameter.values():
        kind = min((_kind(place, outputs) for place in shared), key=get_args(Kind).index)
        names = dict.fromkeys([place.name() for place in shared] + [".".join(place.keys) for place in shared])
        decays = kind != "vector" and not any(_is_exempt(place, exempt) for place in shared)
        listed.append(ModelParameter(shared[0].param, tuple(names), kind, decays))
    return listed


def _places(path: tuple[nn.Module, ...], keys: tuple[str, ...]) -> Iterator[_Place]:
    # Not `named_parameters` and `named_children`: wrappers override the first, and the second hides a second name.
    for key, param in path[-1]._parameters.items():
        if param is not None:
            yield _Place(param, path, (*keys, key))
    for key, child in path[-1]._modules.items():
        if child is not None and child not in path:
            yield from _places((*path, child), (*keys, key))


def _has_method(module: nn.Module, name: str) -> bool:
    """Not `hasattr`: a wrapper passes that on to the module inside it, whose names are other than its own."""
    return hasattr(type(module), name) or name in vars(module)


def _is_convolution(layer: nn.Module) -> bool:
    return hasattr(layer, "kernel_size")  # also those that do not extend torch's


def _is_layers_weight(place: _Place) -> bool:
    """Whether it is known to map inputs to outputs, even if there is only one of either."""
    holder = place.path[-1]
    return place.keys[-1] == "weight" and isinstance(holder, (nn.Linear, nn.modules.conv._ConvNd, *_TABLES))


def _require_shape(place: _Place) -> None:
    param = place.param
    if not param.requires_grad:
        return
    if isinstance(param, nn.UninitializedParameter):
        raise ValueError(f"the parameter {place.name()!r} has no shape yet: run the model once first")
    if getattr(param, "_is_flat_param", False) or (_is_layers_weight(place) and param.ndim < 2):
        raise ValueError(
            f"the parameter {place.name()!r} has been flattened, as by FSDP1 or DeepSpeed's ZeRO 3, so matrices cannot "
            "be told from vectors: use fully_shard, or make the groups yourself"
        )


def _kind(place: _Place, outputs: set[nn.Module]) -> Kind:
    if not place.param.requires_grad:  # it may have no shape, and is never assigned
        return "matrix"
    shape, layer = place.param.shape, place.layer
    if isinstance(layer, _NORMS) or (sum(size > 1 for size in shape) < 2 and not _is_layers_weight(place)):
        return "vector"
    if isinstance(layer, _TABLES):
        return "table"
    if outputs.intersection(place.path):
        return "output"
    if _is_convolution(layer) or isinstance(layer, nn.Bilinear) or _is_layers_weight(place):
        return "matrix"
    if len(shape) > 2 and shape[0] == 1:  # it is added to each example of a batch, as learned positions are
        return "table"
    if len(shape) == 2 and _has_stack_of(place.path[-1], shape[0]):  # a bias for each expert
        return "vector"
    return "stack" if len(shape) == 3 else "matrix"


def _has_stack_of(module: nn.Module, length: int) -> bool:
    params = (param for param in module._parameters.values() if param is not None and not nn.parameter.is_lazy(param))
    return any(param.ndim == 3 and param.shape[0] == length for param in params)


def _declared_outputs(model: nn.Module) -> set[nn.Module]:
    """Every module is asked, since the one that knows may be inside a wrapper or a training module."""
    outputs: set[Any] = set()
    for module in model.modules():
        if _has_method(module, "get_output_embeddings"):
            try:
                found = module.get_output_embeddings()  # type: ignore[operator]
            except NotImplementedError:
                continue
            outputs.update(found if isinstance(found, list | tuple) else [found])
    return {output for output in outputs if isinstance(output, nn.Module)}


def _last_linear(places: list[_Place]) -> set[nn.Module]:
    """A classifier declares no output layer. It is the last layer, if that is linear and follows others."""
    if not places or not isinstance((last := places[-1]).layer, nn.Linear):
        return set()
    layer = last.layer if last.adapter is None else last.adapter
    above = last.path[: last.path.index(layer)]
    ends_a_repeated_block = any(
        isinstance(parent, nn.ModuleList | nn.Sequential)
        and not isinstance(block, nn.Sequential)
        and sum(type(sibling) is type(block) for sibling in parent) > 1
        for parent, block in pairwise(above)
    )
    return set() if ends_a_repeated_block or layer in places[0].path else {layer}


def _exempt(module: Any) -> list[str]:
    names = module.no_weight_decay() or ()
    return [names] if isinstance(names, str) else list(names)


def _is_exempt(place: _Place, exempt: dict[nn.Module, list[str]]) -> bool:
    """A module's `no_weight_decay()` gives names in that module: of parameters, of modules, or patterns."""
    return any(
        fnmatchcase(place.name(depth), pattern) or place.name(depth).startswith(f"{pattern}.")
        for depth, module in enumerate(place.path)
        for pattern in exempt.get(module, ())
    )
