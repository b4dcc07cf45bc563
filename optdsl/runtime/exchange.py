"""Completes reductions over sharded parameters, with one collective for all tensors of a stage."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from optdsl.runtime import shapes
from optdsl.runtime.description import Domain, Method, Reduction, Stage, Sweep, always
from optdsl.runtime.members import Member
from optdsl.runtime.runner import GRADIENT_SQUARES, Runner

Seats = Mapping[Member, tuple[Runner, int]]  # of the members that have a gradient

GRADIENT_STAGE = Stage(sweeps=(Sweep("elements", always, {}, {}, (Reduction(GRADIENT_SQUARES, "sum", None, always),)),))


@dataclass(frozen=True)
class Collective:
    mesh: Any
    mesh_dims: tuple[int, ...]
    operation: str
    members: list[Member]
    parts: list[tuple[Member, str, shapes.Shape]]


def plan_exchange(method: Method, stage: Stage, everyone: Iterable[Member]) -> list[Collective]:
    """Every sharded parameter has a place, with or without a gradient, so that all ranks agree on the layout."""
    collectives: dict[tuple[Any, ...], Collective] = {}

    def join(member: Member, dims: Iterable[int], operation: str) -> Collective | None:
        assert member.sharding
        if not (mesh_dims := member.sharding.mesh_dims(list(dims))):
            return None
        key = (member.sharding.mesh, mesh_dims, operation)
        collective = collectives.setdefault(key, Collective(*key, [], []))
        if member not in collective.members[-1:]:
            collective.members.append(member)
        return collective

    for member in (member for member in everyone if member.sharding):
        ndim = len(member.shape)
        for sweep in stage.sweeps:
            for reduction in (reduction for reduction in sweep.reductions if reduction.when(member.variant)):
                dims = shapes.domain_dims(member.rule, ndim, sweep.domain, reduction.axis)
                if collective := join(member, dims, reduction.operation):
                    collective.parts.append((member, reduction.key, _shape(method, member, reduction)))
        if stage.torch_code and stage.torch_code.when(member.variant):
            join(member, range(ndim), "sum")  # the ranks must agree before they gather the matrix
    return list(collectives.values())


def _shape(method: Method, member: Member, reduction: Reduction) -> shapes.Shape:
    if reduction.axis is None:
        return ()
    domain: Domain | str = method.scratch[reduction.key].domain
    return shapes.domain_shape(shapes.viewed(member.local_shape, member.rule.matrix_view), domain)


def exchange(collective: Collective, seats: Seats) -> None:
    device = collective.members[0].device
    pieces = [
        torch.as_tensor(seats[member][0].read(seats[member][1], key)).reshape(-1).double()
        if member in seats
        else torch.zeros(math.prod(shape), dtype=torch.float64, device=device)
        for member, key, shape in collective.parts
    ]
    present = torch.tensor([member in seats for member in collective.members], dtype=torch.float64, device=device)
    partial = torch.cat([*pieces, present[:0]])
    size, count = len(partial), len(present)
    if collective.operation == "sum":
        buffer = _all_reduce(collective, torch.cat([partial, present]), dist.ReduceOp.SUM)
        complete, ranks = buffer[:size], math.prod(map(collective.mesh.size, collective.mesh_dims))
        disagrees = buffer[size:] % ranks != 0
    else:  # what a collective's maximum does with NaN is not defined
        is_nan = partial.isnan()
        buffer = torch.cat([partial.masked_fill(is_nan, -math.inf), is_nan.double(), present, 1 - present])
        complete, any_nan, any_present, any_absent = _all_reduce(collective, buffer, dist.ReduceOp.MAX).split(
            [size, size, count, count]
        )
        complete, disagrees = complete.masked_fill(any_nan > 0, math.nan), any_present * any_absent > 0
    if disagrees.any():
        member = collective.members[int(disagrees.nonzero()[0])]
        raise RuntimeError(
            f"{member.rule.name}: {member} has a gradient on some of the ranks that share it, but not all"
        )
    results: dict[Runner, list[tuple[int, str, torch.Tensor]]] = {}
    for (member, key, shape), piece in zip(collective.parts, complete.split([len(p) for p in pieces]), strict=False):
        if member in seats:
            runner, position = seats[member]
            results.setdefault(runner, []).append((position, key, piece.view(shape)))
    for runner, items in results.items():
        runner.write(items)


def _all_reduce(collective: Collective, buffer: torch.Tensor, operation: Any) -> torch.Tensor:
    for dim in collective.mesh_dims:
        buffer = all_reduce(buffer, collective.mesh.get_group(dim), operation)
    return buffer


def all_reduce(tensor: torch.Tensor, group: Any, operation: Any) -> torch.Tensor:
    """Under CPU offload the values are on the host, and the group may reach only GPUs."""
    is_out_of_reach = (
        tensor.is_cpu and "gloo" not in dist.get_backend_config(group) and torch.accelerator.is_available()
    )
    moved = tensor.to(torch.accelerator.current_accelerator()) if is_out_of_reach else tensor
    dist.all_reduce(moved, operation, group)
    return moved.to(tensor.device)
