"""Brings gradients that are spread otherwise than their parameters into line, for the length of one step.

Tensor parallelism leaves such gradients, mostly partial sums. Mending them takes collectives, so it happens once,
before any rank looks at its buckets, and in the order of the parameters.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from optdsl.runtime import shards
from optdsl.runtime.collectives import RollCall


class Aligner:
    def __init__(self, rule_name: str) -> None:
        self._rule_name = rule_name
        self._was_needed = False  # once it was, a rank that has no such gradient still answers the roll call

    @contextmanager
    def aligned(self, groups: Sequence[Mapping[str, Any]]) -> Iterator[None]:
        """The user's gradients are put back afterwards, as they were."""
        params: list[Any] = [param for group in groups for param in group["params"]]
        sharded = [(index, param) for index, param in enumerate(params) if shards.is_sharded(param)]
        strays = [(param, param.grad) for _, param in sharded if _is_stray(param)]
        self._was_needed |= bool(strays)
        if self._was_needed:
            answers = [(param, param.grad is not None) for _, param in sharded]
            RollCall(answers, lambda position: f"{self._rule_name}: {_label(groups, sharded[position][0])}").take()
        try:
            for param, gradient in _mended([param for param, _ in strays]):
                param.grad = gradient
            yield
        finally:
            for param, gradient in strays:
                param.grad = gradient


def _label(groups: Sequence[Mapping[str, Any]], index: int) -> str:
    names = [name for group in groups for name in group.get("param_names", ())]
    return f"parameter {names[index]!r}" if index < len(names) else f"parameter {index}"


def _is_stray(param: Any) -> bool:
    gradient = param.grad
    return shards.is_sharded(gradient) and gradient.placements != param.placements


def _mended(params: list[Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    """Partial sums for replicated parameters share a collective. Any other change of placement takes its own."""
    batches: dict[tuple[Any, ...], list[Any]] = {}
    for param in params:
        gradient, pairs = param.grad, list(zip(param.grad.placements, param.placements, strict=True))
        if all(has == wants or (has.is_partial() and wants.is_replicate()) for has, wants in pairs):
            pending = tuple(has if has.is_partial() else shards.replicate() for has, _ in pairs)
            batches.setdefault((param.device_mesh, pending, gradient.dtype), []).append(param)
        else:
            yield param, gradient.redistribute(param.device_mesh, param.placements)
    for (mesh, pending, _), alike in batches.items():
        parts = [shards.local(param.grad) for param in alike]
        flat = torch.cat([part.reshape(-1) for part in parts])
        summed = shards.whole(shards.Sharding(mesh, pending).wrap(flat, tuple(flat.shape)))
        pieces = summed.split_with_sizes([part.numel() for part in parts])
        for param, part, piece in zip(alike, parts, pieces, strict=True):
            yield param, shards.Sharding(mesh, param.placements).wrap(piece.view(part.shape), tuple(param.shape))
