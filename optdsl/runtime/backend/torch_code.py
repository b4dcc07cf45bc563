"""Runs the matrix products and loops between two stages, on whole matrices even where they are sharded."""

from contextlib import nullcontext

import torch

from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.backend.runner import StageRunner
from optdsl.runtime.params import dtensor, shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Domain, Method, TorchCode, Values, active


def domain_of(method: Method, key: str) -> Domain | None:
    """None for a single number."""
    domain = method.scratch[key].domain if key in method.scratch else None
    return None if domain == "tiles" else domain


def run_for_member(method: Method, code: TorchCode, runner: StageRunner, position: int) -> None:
    """Hand `runner` this rank's part of each result. Every rank gathers a sharded member and does all the work."""
    member = runner.members[position]
    view = shapes.viewed(member.shape, member.rule.matrix_view)
    values = {key: runner.read(position, key) for key in active(code.reads, member.variant)}
    for key, value in values.items():
        if (domain := domain_of(method, key)) and (sharding := member.sharding_of(domain)):
            # One rank's back end may hand over a mask where another's hands over numbers.
            part = value.to(storage.arithmetic_dtype(member.dtype)).contiguous()
            values[key] = dtensor.whole(sharding.wrap(part, shapes.domain_shape(view, domain))).to(member.device)
    results = run_on_whole(method, code, member, values)
    for key, value in results.items():
        if sharding := member.sharding_of(domain_of(method, key)):
            results[key] = sharding.part_of(value.contiguous()).to(member.device)
    runner.write([(position, key, value) for key, value in results.items()])


def run_on_whole(method: Method, code: TorchCode, member: Member, values: Values) -> Values:
    view = shapes.viewed(member.shape, member.rule.matrix_view)
    frame = Frame(values, view, storage.arithmetic_dtype(member.dtype), member.device)
    can_autocast = torch.amp.autocast_mode.is_autocast_available(member.device.type)
    with torch.autocast(member.device.type, enabled=False) if can_autocast else nullcontext():
        code.function(member.variant, frame)
    results = {}
    for key in active(code.writes, member.variant):
        value, domain = frame.values[key], domain_of(method, key)
        results[key] = frame.spread(value, domain) if domain and value.dtype is not torch.bool else value
    return results
