"""Finds the layers that give a model's outputs: those that it declares, and those that its structure shows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from optdsl.optim._modules import TABLES, has_method, is_adapter, is_convolution, widths

_DECLARING = ("get_output_embeddings", "get_classifier")  # transformers' and timm's
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _Layer(NamedTuple):
    """A linear layer or a convolution."""

    module: nn.Module  # with its adapter, if it has one
    above: tuple[nn.Module, ...]  # from the model down to its parent
    inputs: int
    outputs: int
    is_linear: bool


def output_layers(model: nn.Module) -> set[nn.Module]:
    layers = list(_layers(model, ()))
    blocks = {block for parent in model.modules() for block in _blocks(parent)}
    outside = [layer for layer in layers if blocks.isdisjoint(layer.above)]
    declared, heads = _declared(model), _heads(model, layers, outside, blocks)
    if not declared and outside and _ends_the_model(last := outside[-1], model):
        feeds_a_head = any(head.inputs == last.outputs for head in heads)
        if not feeds_a_head and (last.is_linear or not heads):
            heads.append(last)
    return declared | {head.module for head in heads}


def _declared(model: nn.Module) -> set[nn.Module]:
    """Every module is asked, since the one that knows may be inside a wrapper or a training module."""
    outputs: list[Any] = []
    for ask in (getattr(module, name) for module in model.modules() for name in _DECLARING if has_method(module, name)):
        try:
            found = ask()
        except (NotImplementedError, AttributeError):  # the second, if a backbone's head was deleted
            continue
        outputs += found if isinstance(found, list | tuple) else [found]
    return {each for each in outputs if isinstance(each, nn.Module) and any(True for _ in each.parameters())}


def _layers(module: Any, above: tuple[nn.Module, ...]) -> Iterator[_Layer]:
    layer = module.get_base_layer() if is_adapter(module) else module
    if sizes := widths(layer):
        yield _Layer(module, above, *sizes, not is_convolution(layer))
    else:
        for child in (child for child in layer.children() if child not in above):
            yield from _layers(child, (*above, module))


def _blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """The module's children that are repeated blocks, or that are listed as such in a model of one block."""
    kinds: dict[type, list[nn.Module]] = {}
    for child in parent.children():
        kinds.setdefault(type(child), []).append(child)
    for kind, alike in kinds.items():
        if len(alike) > 1 and isinstance(parent, _LISTS) and not issubclass(kind, nn.Sequential):
            yield from alike
        elif len(alike) > 1 or isinstance(parent, nn.ModuleList):
            # A head may be a `Sequential` too, and have a twin. But it could not follow itself, as a block can.
            sizes = [[(layer.inputs, layer.outputs) for layer in _layers(child, ())] for child in alike]
            for child, own in zip(alike, sizes, strict=True):
                is_repeated = sizes.count(own) > 1 or isinstance(parent, nn.ModuleList)
                if own and is_repeated and own[-1][1] in (inputs for inputs, _ in own):
                    yield child


def _heads(model: nn.Module, layers: list[_Layer], outside: list[_Layer], blocks: set[nn.Module]) -> list[_Layer]:
    """The linear layers that read what another layer writes, and whose outputs fit no other layer."""
    tables = [module for module in model.modules() if isinstance(module, TABLES)]
    last_child = {layer.above[-1]: layer for layer in layers if layer.above}
    trunks = {model} | {module for layer in layers if not blocks.isdisjoint(layer.above) for module in layer.above}
    trunks = {module for module in trunks if not isinstance(module, nn.Sequential)}
    heads = []
    for layer in outside:
        # In a `Sequential`, or a module of its own such as an attention, the earlier layers feed what follows.
        if not (
            layer.is_linear and layer.above and (layer.above[-1] in trunks or last_child[layer.above[-1]] is layer)
        ):
            continue
        others = [other for other in layers if other.module is not layer.module]
        written = {other.outputs for other in others} | {table.embedding_dim for table in tables}
        read = {other.inputs for other in others}
        scores_a_table = any(layer.outputs == table.num_embeddings for table in tables)
        # A fused projection is cut into parts before it is read.
        may_be_fused = layer.outputs in [2 * width for width in read] or not layer.outputs % max(layer.inputs, 1)
        if layer.inputs in written and layer.outputs not in read and (scores_a_table or not may_be_fused):
            heads.append(layer)
    return heads


def _ends_the_model(layer: _Layer, model: nn.Module) -> bool:
    """Whether it has the last of the model's parameters, and not the first."""
    own, params = set(layer.module.parameters()), list(model.named_parameters(remove_duplicate=False))
    return bool(params) and params[-1][1] in own and any(param not in own for _, param in params)
