"""Gives each DTensor gradient its parameter's placements, for the length of one step.

Tensor parallelism leaves gradients with other placements, mostly partial sums. Changing those takes collectives, so
it happens once, before any rank looks at its buckets, and in the order of the parameters.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from optdsl.runtime.backend.stages import ONE_PROCESS
from optdsl.runtime.distributed.collectives import PresenceCheck, Ranks
from optdsl.runtime.params import dtensor, storage, strides
from optdsl.runtime.params.member import Member

_CPU_PIECE = 1 << 18  # elements


class GradientAligner:
    """Swaps an optimizer's misplaced gradients for aligned ones while a step runs."""

    def __init__(self, rule_name: str) -> None:
        self._rule_name = rule_name
        self._was_needed = False  # from then on a rank joins the presence check even if it has nothing to align

    @contextmanager
    def aligned(self, groups: Sequence[Mapping[str, Any]]) -> Iterator[None]:
        """The user's gradients are put back afterwards, as they were."""
        params: list[Any] = [param for group in groups for param in group["params"]]
        sharded = [(index, param) for index, param in enumerate(params) if dtensor.is_sharded(param)]
        misplaced = [(param, param.grad) for _, param in sharded if _is_misplaced(param)]
        self._was_needed |= bool(misplaced)
        if self._was_needed:
            flags = [(param, param.grad is not None) for _, param in sharded]
            PresenceCheck(flags, lambda position: f"{self._rule_name}: {_label(groups, sharded[position][0])}").run()
        try:
            for param, gradient in _aligned([param for param, _ in misplaced]):
                param.grad = gradient
            yield
        finally:
            for param, gradient in misplaced:
                param.grad = gradient


def _label(groups: Sequence[Mapping[str, Any]], index: int) -> str:
    names = [name for group in groups for name in group.get("param_names", ())]
    return f"parameter {names[index]!r}" if index < len(names) else f"parameter {index}"


def _is_misplaced(param: Any) -> bool:
    gradient = param.grad
    return dtensor.is_sharded(gradient) and gradient.placements != param.placements


def _aligned(params: list[Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    """Partial sums for replicated parameters share a collective. Any other change of placement takes its own."""
    batches: dict[tuple[Any, ...], list[Any]] = {}
    for param in params:
        gradient, pairs = param.grad, list(zip(param.grad.placements, param.placements, strict=True))
        if all(has == wants or (has.is_partial() and wants.is_replicate()) for has, wants in pairs):
            pending = tuple(has if has.is_partial() else dtensor.replicate() for has, _ in pairs)
            batches.setdefault((param.device_mesh, pending, gradient.dtype), []).append(param)
        else:
            yield param, gradient.redistribute(param.device_mesh, param.placements)
    for (mesh, pending, _), alike in batches.items():
        parts = [dtensor.local(param.grad) for param in alike]
        flat = torch.cat([part.reshape(-1) for part in parts])
        summed = dtensor.whole(dtensor.Sharding(mesh, pending).wrap(flat, tuple(flat.shape))).to(flat.device)
        pieces = summed.split_with_sizes([part.numel() for part in parts])
        for param, part, piece in zip(alike, parts, pieces, strict=True):
            yield param, dtensor.Sharding(mesh, param.placements).wrap_here(piece.view(part.shape), tuple(param.shape))


def gradient_squares(params: Sequence[Any]) -> list[torch.Tensor]:
    """Terms that add up to the squared norm of any gradients, for optimizers that cannot measure their own."""
    by_sharding: dict[dtensor.Sharding | None, list[torch.Tensor]] = {}
    for param in params:  # those without a gradient too, so that every rank joins every collective
        terms = by_sharding.setdefault(sharding := dtensor.Sharding.of(param), [])
        if (gradient := param.grad) is not None:
            part = sharding.part_of(gradient) if sharding else gradient
            flat = (part.coalesce().values() if part.is_sparse else part).reshape(-1)
            # In pieces, so that the temporaries stay in a CPU's cache.
            for piece in flat.split(_CPU_PIECE) if flat.is_cpu else [flat]:
                real = torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece
                terms.append(real.to(storage.arithmetic_dtype(real.dtype)).square().sum())
    sums = by_sharding.pop(None, [])
    for sharding, terms in by_sharding.items():
        assert sharding
        cuts = tuple(dim for dim in Ranks.all_of(sharding.mesh).dims if dim not in sharding.replicating_dims)
        total = torch.as_tensor(ONE_PROCESS.add_up([terms])[0], dtype=torch.float64)
        sums.append(Ranks(sharding.mesh, cuts).all_reduce(total, "sum"))
    return sums


def with_zero_gradients(asked: list[Member], members: list[Member]) -> list[Member]:
    """The members in `asked` whose gradients are zero on all ranks, which all have `members`. The host waits."""
    parts = {member: member.local_gradient() for member in asked}
    moves = {member: not strides.has_values(part) or bool(part.any()) for member, part in parts.items()}
    for mesh in dict.fromkeys(member.sharding.mesh for member in asked if member.sharding):
        alike = [member for member in members if member.sharding and member.sharding.mesh == mesh]
        flags = torch.tensor([moves.get(member, False) for member in alike], dtype=torch.float64, device="cpu")
        moves |= zip(alike, map(bool, Ranks.all_of(mesh).all_reduce(flags, "max")), strict=True)
    return [member for member in asked if member.numel and not moves[member]]
