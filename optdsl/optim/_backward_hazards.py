"""Finds what makes a gradient unfit for a step at the moment that autograd delivers it.

Neither a `GradScaler` nor DDP leaves a mark on a parameter, and both would report too late: after the weights have
moved. So their live instances are looked up, which reads and changes nothing of theirs.
"""

import gc
import sys
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

import torch

from optdsl.runtime import layers

_SCALER = ("torch.amp", "GradScaler")
_AVERAGERS = (
    ("torch.nn.parallel", "DistributedDataParallel"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel"),
)
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_ROOT_DEPTH = 4  # operations that may follow `scaler.scale(loss)`, such as a division by the number of micro-batches

_scalers, _averagers = layers.Instances(_SCALER), layers.Instances(*_AVERAGERS)


def averaging_wrapper(param_ids: Collection[int]) -> str | None:
    """The name of a wrapper that has yet to average one of these parameters' gradients when its hook runs."""

    def search() -> str | None:
        for wrapper in _averagers:
            if "training" in vars(wrapper) and any(id(param) in param_ids for param in wrapper.parameters()):
                return type(wrapper).__name__
        return None

    if search() is None:
        return None
    gc.collect()  # it may be one that was dropped
    return search()


def loss_is_scaled() -> bool:
    """Whether some `GradScaler` is in use, and the running backward pass may be of a loss that it multiplied."""

    def search() -> bool:
        return any(map(layers.torch_private.has_scaled, _scalers))

    if not search() or not _loss_may_be_multiplied():
        return False
    gc.collect()
    return search()


def _loss_may_be_multiplied() -> bool:
    """Tells this pass from that of another model's scaler. In doubt, yes."""
    nodes: list[Any] = [getattr(root, "grad_fn", None) for root in _roots()]
    if not nodes:
        return True
    for _ in range(_ROOT_DEPTH):
        nodes = [node for node in nodes if node is not None]
        for node in nodes:
            is_scaling = node.name() == "MulBackward0" and node.next_functions[1][0] is None
            if is_scaling or node.name() == "CompiledFunctionBackward":
                return True
        nodes = [parent for node in nodes for parent, _ in node.next_functions]
    return False


def clipping_setting() -> str | None:
    """The setting that turns clipping off, if a trainer that clips is running the backward pass."""
    for frame in _callers():
        module = frame.f_globals.get("__name__")
        if module == "transformers.trainer":
            if (getattr(getattr(frame.f_locals.get("self"), "args", None), "max_grad_norm", None) or 0) > 0:
                return "TrainingArguments(max_grad_norm=0)"
        elif module in _LIGHTNING and (getattr(frame.f_locals.get("self"), "gradient_clip_val", None) or 0) > 0:
            return "Trainer(gradient_clip_val=None)"
    return None


def running_losses() -> list[torch.Tensor]:
    return [root for root in _roots() if isinstance(root, torch.Tensor)]


def _roots() -> Iterator[Any]:
    """What `backward` was called on."""
    for frame in _callers():
        if frame.f_code is torch.autograd.backward.__code__:
            roots = frame.f_locals.get("tensors", ())
            yield from roots if isinstance(roots, tuple | list) else (roots,)


def _callers() -> Iterator[FrameType]:
    """The calls of `backward`, and the frames around them. Hooks of an accelerator's tensors run in another thread."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        is_outside = False
        while frame is not None:
            if is_outside := is_outside or frame.f_code is torch.autograd.backward.__code__:
                yield frame
            frame = frame.f_back
