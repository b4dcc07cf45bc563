"""Runs the matrix products and loops between two stages: on whole matrices, and on many of one shape at once."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backend import products
from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.params import dtensor, shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Domain, Method, TorchCode, Values, active

# The most elements that go through the code at once. On a CPU, its temporaries should stay in the cache.
_CPU_STACK, _DEVICE_STACK = 1 << 20, 1 << 23


class StackFrame(Frame):
    """A frame whose tensors are those of many parameters, under `torch.vmap`."""

    def add_product(self, a: Any, x: Tensor, b: Any, y: Tensor, z: Tensor) -> Tensor:
        return products.add_product(a, x, b, y, z, products.add_stacked_product)


def domain_of(method: Method, key: str) -> Domain | None:
    """None for a single number."""
    domain = method.scratch[key].domain if key in method.scratch else None
    return None if domain == "tiles" else domain


def run_for_member(method: Method, code: TorchCode, member: Member, read: Callable[[str], Any]) -> Values:
    """Returns this rank's part of each result. Every rank gathers a sharded member and does all the work."""
    view = shapes.viewed(member.shape, member.rule.matrix_view)
    values = {key: read(key) for key in active(code.reads, member.variant)}
    for key, value in values.items():
        if (domain := domain_of(method, key)) and (sharding := member.sharding_of(domain)):
            # One rank's back end may hand over a mask where another's hands over numbers.
            part = value.to(storage.arithmetic_dtype(member.dtype)).contiguous()
            values[key] = dtensor.whole(sharding.wrap(part, shapes.domain_shape(view, domain))).to(member.device)
    results = run_on_whole(method, code, member, values)
    for key, value in results.items():
        if sharding := member.sharding_of(domain_of(method, key)):
            results[key] = sharding.part_of(value.contiguous()).to(member.device)
    return results


def run_on_whole(method: Method, code: TorchCode, member: Member, values: Values, kind: type[Frame] = Frame) -> Values:
    """A result has the shape of its domain, and the dtype that the code left it in."""
    view = shapes.viewed(member.shape, member.rule.matrix_view)
    frame = kind(values, view, storage.arithmetic_dtype(member.dtype), member.device)
    can_autocast = torch.amp.autocast_mode.is_autocast_available(member.device.type)
    with torch.autocast(member.device.type, enabled=False) if can_autocast else nullcontext():
        code.function(member.variant, frame)
    results = {}
    for key in active(code.writes, member.variant):
        value, domain = frame.values[key], domain_of(method, key)
        if domain and isinstance(value, Tensor) and value.device == member.device:
            value = value.expand(shapes.domain_shape(view, domain))
        elif domain:
            value = frame.spread(value, domain)
        results[key] = value
    return results


def run_on_stack(
    method: Method, code: TorchCode, member: Member, common: Values, stacked: Values, count: int
) -> Iterator[tuple[slice, Values]]:
    """Run the code for `count` matrices like `member`, which are the first axis of each of `stacked`.

    Yields some of them at a time: their places on that axis, and their results, which have it too.
    """

    def run(own: Values, kind: type[Frame], _: Any = None) -> Values:
        results = run_on_whole(method, code, member, common | own, kind)
        return {key: v if isinstance(v, Tensor) else torch.tensor(v, dtype=torch.float64) for key, v in results.items()}

    size = max((_CPU_STACK if member.device.type == "cpu" else _DEVICE_STACK) // max(member.numel, 1), 1)
    size = -(-count // -(-count // size)) if count else 1  # equal shares
    for start in range(0, count, size):
        places = slice(start, stop := min(start + size, count))
        if stop - start == 1:
            results = run({key: value[start] for key, value in stacked.items()}, Frame)
            yield places, {key: value[None] for key, value in results.items()}
        else:
            own = {key: value[places] for key, value in stacked.items()}
            yield places, torch.vmap(run, in_dims=(0, None, 0))(own, StackFrame, torch.empty(stop - start, 0))
