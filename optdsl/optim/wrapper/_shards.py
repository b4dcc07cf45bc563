"""`DTensor` parameters: their local shards, and the process groups that hold the other shards."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

# An attribute stands in for `isinstance(x, DTensor)`: importing that class is slow, and fails in some builds.


def layout_of(tensor: Tensor) -> tuple[Any, Any] | None:
    """The mesh and the placements of a `DTensor`, and `None` for any other tensor."""
    mesh = getattr(tensor, "device_mesh", None)
    return None if mesh is None else (mesh, tuple(tensor.placements))  # type: ignore[attr-defined]


def local(tensor: Tensor) -> Tensor:
    """The elements that this process holds. Call it with gradients disabled."""
    return tensor.to_local() if hasattr(tensor, "device_mesh") else tensor  # type: ignore[attr-defined]


def shard_groups(tensor: Tensor) -> tuple[Any, ...]:
    """The process groups of the mesh axes along which ranks hold different elements of `tensor`."""
    if (layout := layout_of(tensor)) is None:
        return ()
    mesh, placements = layout
    split_axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(axis) for axis in split_axes if mesh.size(axis) > 1)


def pool_over_shards(table: Tensor, params: Iterable[Tensor]) -> Tensor:
    """Sum `table` over every rank that holds a shard of one of `params`.

    A parameter's shards may each be counted several times, but all equally often, so ratios within its row are right.
    That lets one collective serve parameters with different placements.
    """
    layouts = {layout: param for param in params if (layout := layout_of(param)) is not None}
    groups = list(dict.fromkeys(group for param in layouts.values() for group in shard_groups(param)))
    if not groups:
        return table
    meshes = [mesh for mesh, _ in layouts]
    if len(groups) > 1 and any(mesh.size() == dist.get_world_size() for mesh in meshes):
        groups = [dist.group.WORLD]
    # Under CPU offload the shards are not on the kind of device that the mesh communicates on.
    if table.device.type != meshes[0].device_type:
        table = table.to(meshes[0].device_type)
    for group in groups:
        dist.all_reduce(table, group=group)
    return table
