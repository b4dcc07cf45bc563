"""Recognises torch's modules and those of other libraries, which it does not import."""

from typing import Any

from torch import nn

from optdsl.runtime.layers import torch_private

TABLES = (nn.Embedding, nn.EmbeddingBag)


def has_method(module: nn.Module, name: str) -> bool:
    """Whether the module itself has a method. `hasattr` would also find those of a module that it wraps."""
    return hasattr(type(module), name) or name in vars(module)


def is_adapter(module: nn.Module) -> bool:
    """Whether it is PEFT's stand-in for a layer."""
    return has_method(module, "get_base_layer")


def is_convolution(layer: nn.Module) -> bool:
    return hasattr(layer, "kernel_size")  # also those that do not extend torch's


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D` or a copy of that class: `nf` outputs, and a weight of (inputs, outputs)."""
    # A parametrized weight is not read, since that would advance a spectral norm's iteration.
    weight: Any = torch_private.own_parameters(layer).get("weight")
    if weight is None:
        return {"nf", "nx"} <= vars(layer).keys() and "parametrizations" in torch_private.own_children(layer)
    is_linear = "nf" in vars(layer) and not isinstance(layer, nn.Linear) and not nn.parameter.is_lazy(weight)
    return is_linear and weight.shape[1:] == (layer.nf,)


def widths(layer: Any) -> tuple[int, int] | None:
    """The numbers of inputs and outputs of a linear layer or a convolution."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    if isinstance(layer, torch_private.CONVOLUTIONS):
        return layer.in_channels, layer.out_channels
    if is_transposed_linear(layer):
        return vars(layer).get("nx") or layer.weight.shape[0], layer.nf
    return None
