"""Runs the matrix work between two stages: on whole matrices, and on many of one shape at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backend import decompositions, products
from optdsl.runtime.backend.decompositions import Decomposition, Results
from optdsl.runtime.backend.failures import report
from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.backend.runner import as_float64
from optdsl.runtime.params import dtensor, shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Domain, Method, TorchCode, Values, active, never, state_key

# The most elements that go through the code at once. On a CPU, its temporaries should stay in the cache.
_CPU_STACK, _DEVICE_STACK = 1 << 20, 1 << 23


class StackFrame(Frame):
    """A frame whose tensors are those of many parameters, under `torch.vmap`."""

    def add_product(self, a: Any, x: Tensor, b: Any, y: Tensor, z: Tensor) -> Tensor:
        return products.add_product(a, x, b, y, z, products.add_stacked_product)

    def _decompose(self, x: Tensor, how: Decomposition) -> Results:
        return decompositions.decompose_stack(x, how, lambda failed: self.failures.append(failed))


def domain_of(method: Method, key: str) -> Domain | None:
    """None for a single number."""
    domain = method.scratch[key].domain if key in method.scratch else None
    return None if domain == "tiles" else domain


def run_for_member(method: Method, code: TorchCode, member: Member, read: Callable[[str], Any]) -> Values:
    """Returns this rank's part of each result. Every rank gathers a sharded member and does all the work."""
    view = shapes.viewed(member.shape, member.rule.matrix_view)
    values = {key: read(key) for key in code.inputs(member.variant)}
    for key, value in values.items():
        if (domain := domain_of(method, key)) and (sharding := member.sharding_of(domain)):
            # One rank's back end may hand over a mask where another's hands over numbers.
            part = value.to(storage.arithmetic_dtype(member.dtype)).contiguous()
            values[key] = dtensor.whole(sharding.wrap(part, shapes.domain_shape(view, domain))).to(member.device)
    failures: list[Tensor] = []
    results = _run_on_whole(method, code, member, values, Frame, failures)
    _report(failures, [member], 0)
    for key, value in results.items():
        if sharding := member.sharding_of(domain_of(method, key)):
            results[key] = sharding.part_of(value.contiguous()).to(member.device)
    return results


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = torch.amp.autocast_mode.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _run_on_whole(
    method: Method, code: TorchCode, member: Member, values: Values, kind: type[Frame], failures: list[Tensor]
) -> Values:
    """A result has the shape of its domain, and the dtype that the code left it in."""
    view = shapes.viewed(member.shape, member.rule.matrix_view)
    frame = kind(values, view, storage.arithmetic_dtype(member.dtype), member.device, failures=failures)
    frame.state = {name: values[state_key(name)] for name in active(code.loads, member.variant)}
    has_factors = code.stores or code.decomposes is not never
    with (
        without_autocast(member.device),
        products.full_precision(member.device) if has_factors else nullcontext(),
    ):
        code.function(member.variant, frame)
    results = {state_key(name): frame.new[name] for name in active(code.stores, member.variant)}
    for key in active(code.writes, member.variant):
        value, domain = frame.values[key], domain_of(method, key)
        if domain and isinstance(value, Tensor) and value.device == member.device:
            value = value.expand(shapes.domain_shape(view, domain))
        elif domain:
            value = frame.spread(value, domain)
        results[key] = value
    return results


def run_on_stack(
    method: Method, code: TorchCode, runs: Sequence[Member], common: Values, stacked: Values
) -> Iterator[tuple[slice, Values]]:
    """Run the code for the matrices that `runs` stand for, which are alike, and the first axis of each of `stacked`.

    Yields some of them at a time: their places on that axis, and their results, which have it too.
    """
    member, count = runs[0], sum(run.count for run in runs)
    failures: list[Tensor] = []

    def run(own: Values, kind: type[Frame], _: Any = None) -> Values:
        results = _run_on_whole(method, code, member, common | own, kind, failures)
        return {key: v if isinstance(v, Tensor) else as_float64(v, member.device) for key, v in results.items()}

    size = max((_CPU_STACK if member.device.type == "cpu" else _DEVICE_STACK) // max(member.numel, 1), 1)
    size = -(-count // -(-count // size)) if count else 1  # equal shares
    for start in range(0, count, size):
        places = slice(start, stop := min(start + size, count))
        if stop - start == 1:
            results = run({key: value[places][0] for key, value in stacked.items()}, Frame)
            results = {key: value[None] for key, value in results.items()}
        else:
            own = {key: value[places] for key, value in stacked.items()}
            results = torch.vmap(run, in_dims=(0, None, 0))(own, StackFrame, torch.empty(stop - start, 0))
        _report(failures, runs, start)
        yield places, results


def _report(failed: list[Tensor], runs: Sequence[Member], start: int) -> None:
    """Each failure is a mask whose first axis is over the matrices of `runs`, from `start` on. They are cleared."""
    members = [run for run in runs for _ in range(run.count)] if failed else []
    for place in (place for mask in failed for place in mask.nonzero()[:, 0].tolist()):
        report(members[start + place])
    failed.clear()
