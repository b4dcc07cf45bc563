"""Runs the matrix products and loops between two stages, on whole matrices even where they are sharded."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from optdsl.runtime import shapes, shards, storage
from optdsl.runtime.description import Domain, Method, TorchCode, Values, active
from optdsl.runtime.eager.frame import Frame
from optdsl.runtime.members import Member


def run_torch_code(method: Method, code: TorchCode, member: Member, read: Callable[[str], Any]) -> Values:
    """Returns this rank's part of each result."""
    view = shapes.viewed(member.shape, member.rule.matrix_view)
    frame = Frame({}, view, storage.arithmetic_dtype(member.dtype), member.device)

    def domain_of(key: str) -> Domain | None:
        domain = method.scratch[key].domain if key in method.scratch else None
        return None if domain == "tiles" else domain

    for key in active(code.reads, member.variant):
        frame.values[key] = value = read(key)
        if (domain := domain_of(key)) and (sharding := member.sharding_of(domain)):
            frame.values[key] = shards.whole(sharding.wrap(value.contiguous(), shapes.domain_shape(view, domain)))
    can_autocast = torch.amp.autocast_mode.is_autocast_available(member.device.type)
    with torch.autocast(member.device.type, enabled=False) if can_autocast else nullcontext():
        code.function(member.variant, frame)
    results = {}
    for key in active(code.writes, member.variant):
        value = frame.values[key]
        if (domain := domain_of(key)) and value.dtype is not torch.bool:
            value = frame.spread(value, domain)
        sharding = member.sharding_of(domain)
        results[key] = sharding.part_of(value.contiguous()) if sharding else value
    return results
