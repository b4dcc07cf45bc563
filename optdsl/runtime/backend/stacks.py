"""Runs a kernel runner's torch code on stacks: neighbouring rows of its tables, whose matrices lie side by side."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby
from operator import is_not
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from optdsl.runtime.backend import failures, products, torch_code
from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.backend.recording import Recording
from optdsl.runtime.backend.runner import Call, Inputs, Work
from optdsl.runtime.params import dtensor, strides
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import TorchCode, active, state_key, state_name

# The most elements of a stack. On a CPU its temporaries should stay in the cache. Products alone have few of them.
_CPU_STACK, _DEVICE_STACK, _BOUND_STACK = 1 << 20, 1 << 24, 1 << 26


class Rows(Protocol):
    """What stacks need of their runner. They keep no reference to it, so that dropping it frees its memory at once."""

    work: Work
    inputs: Inputs
    runs: list[Member]
    first_rows: list[int]  # of each run, and then the number of rows
    product_kernel: products.Kernel | None

    def run_at(self, row: int) -> Member: ...

    def common(self, run: Member, key: str) -> Any: ...

    def places(self, rows: range, key: str) -> Tensor: ...

    def hold(self, place: Tensor, value: Tensor) -> None: ...


class Stacks:
    """One stage's torch code for one runner. If it only multiplies, it becomes a list of calls on the scratch."""

    def __init__(self, work: Work, code: TorchCode) -> None:
        method, reads = work.method, code.inputs(work.variant)
        self._work, self._code = work, code
        self._common = [key for key in reads if key in method.numbers or key in method.facts]
        self._own = [key for key in reads if key not in self._common]
        self._stores = list(map(state_key, active(code.stores, work.variant)))
        self._columns: list[Any] = []  # the hyperparameters that the stacks were formed for
        self._is_guarded = False
        self._stacks: list[range] = []
        self._shares: list[tuple[Tensor, int]] = []  # results, with the replica that computes each
        self._recordings: list[Recording] = []
        self._calls: list[Call] | None = None

    def is_stale(self, runner: Rows) -> bool:
        """Whether a number that is bound into the calls has changed, or one by which the stacks were formed."""
        columns = map(runner.inputs.answers.columns.get, self._common)
        is_guarded = torch_code.is_guarded(self._code, self._work.device)
        return is_guarded != self._is_guarded or any(map(is_not, columns, self._columns))

    def record(self, runner: Rows) -> int:
        """Form the stacks, and return the bytes that `bind` needs for temporaries."""
        self._columns = list(map(runner.inputs.answers.columns.get, self._common))
        self._is_guarded = torch_code.is_guarded(self._code, self._work.device)
        given = [[column[run.group] for column in self._columns if column] for run in runner.runs]
        has_tensors = any(isinstance(value, Tensor) for values in given for value in values)
        is_bound = self._code.only_multiplies(self._work.variant) and not has_tensors
        most = _CPU_STACK if self._work.device.type == "cpu" else _BOUND_STACK if is_bound else _DEVICE_STACK

        def likeness(index: int) -> tuple[Any, ...]:
            run = runner.runs[index]
            group = run.group if self._work.method.per_group else None
            numbers = [id(x) if isinstance(x, Tensor) else x for x in given[index]]
            return run.shape, run.transposition, run.owner, group, numbers

        self._stacks, self._shares = [], []
        for _, alike in groupby(range(len(given)), key=likeness):
            first, *others = alike
            rows = range(runner.first_rows[first], runner.first_rows[first + len(others) + 1])
            if own := self._share_out(runner, rows):
                self._stacks += torch_code.equal_shares(own, most // max(runner.runs[first].numel, 1))
        self._recordings = [self._record(runner, rows) for rows in self._stacks] if is_bound else []
        self._calls = [] if is_bound else None
        return max(map(Recording.lay_out, self._recordings), default=0)

    def _share_out(self, runner: Rows, rows: range) -> range:
        """This replica's rows. Matrix state has an owner, and other work goes round, unless it may fail."""
        work, group, run = self._work, runner.inputs.replica_group, runner.run_at(rows[0])
        writes = active(self._code.writes, work.variant)
        if _has_replica_as_owner(run):
            turns = [(run.owner, rows)]
        elif (
            group and run.numel and writes and not (self._code.may_fail(work.variant) or dtensor.is_sharded(run.param))
        ):
            first = len(self._shares) // len(writes) + run.wave  # so small stacks go round
            turns = list(enumerate(torch_code.equal_shares(rows, -(-len(rows) // group.size())), first))
        else:
            return rows
        for turn, part in turns:
            for place in (runner.places(part, key) for key in writes):
                self._shares.append((place.as_strided((strides.reach(place),), (1,)), turn % group.size()))
        return next((part for turn, part in turns if turn % group.size() == group.rank()), range(0))

    def _record(self, runner: Rows, rows: range) -> Recording:
        run, frame = runner.run_at(rows[0]), Recording(self._work.widths)
        frame.values |= {key: runner.common(run, key) for key in self._common}
        for key in self._own:
            table = frame.state if state_name(key) else frame.values
            table[state_name(key) or key] = frame.stand_in(runner.places(rows, key))
        self._code.function(run.variant, frame)
        places = {key: runner.places(rows, key) for key in active(self._code.writes, run.variant)}
        frame.deliver(places, {str(state_name(key)): runner.places(rows, key) for key in self._stores})
        return frame

    def bind(self, runner: Rows, room: Tensor) -> None:
        with _on(self._work.device):
            calls = [
                call for each in self._recordings for call in each.bind(room, runner.product_kernel, self._is_guarded)
            ]
        self._calls, self._recordings = None if self._calls is None else calls, []

    def run(self, runner: Rows) -> None:
        if self._calls and self._stores:
            runner.inputs.before_storing()
        calls = [partial(self._run, runner, rows) for rows in self._stacks] if self._calls is None else self._calls
        with _on(self._work.device), torch_code.without_autocast(self._work.device):
            for call in calls:
                call()
            group = runner.inputs.replica_group
            for work in [dist.broadcast(x, group=group, async_op=True, group_src=rank) for x, rank in self._shares]:
                work.wait()
            if group and self._code.may_fail(self._work.variant):
                failures.tell_ranks(
                    [run for run in runner.runs if _has_replica_as_owner(run)], group, self._work.device
                )

    def _run(self, runner: Rows, rows: range) -> None:
        run = runner.run_at(rows[0])
        values = {key: runner.common(run, key) for key in self._common}
        values |= {key: runner.places(rows, key) for key in self._own}
        member_at: Callable[[int], Member] = lambda place: runner.run_at(rows[place])  # noqa: E731
        given = {value.untyped_storage().data_ptr() for value in map(values.get, self._own) if value is not None}

        def deliver(frame: Frame, key: str, value: Tensor | products.Product) -> None:
            place = runner.places(rows, key)
            if isinstance(value, products.Product):
                frame.write_product(value, place)
            elif key in self._stores:
                runner.hold(place, value.clone() if value.untyped_storage().data_ptr() in given else value)
            else:
                place.copy_(value.flatten() if place.ndim == 1 else value)

        method, kernel = self._work.method, runner.product_kernel
        torch_code.run(method, self._code, run, values, (len(rows),), member_at, kernel, deliver)


def _has_replica_as_owner(run: Member) -> bool:
    """Whether one replica owns its matrix state. A rank that shards it sees here only what it owns."""
    return run.owner is not None and not run.sharding


def _on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
