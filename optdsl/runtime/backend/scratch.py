"""Takes all of a step's scratch before its first store, so that running out of memory changes nothing."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from optdsl.runtime.backend.kernel_runner import KernelRunner
from optdsl.runtime.backend.recording import aligned
from optdsl.runtime.backend.runner import Runner
from optdsl.runtime.backend.stacks import Stacks
from optdsl.runtime.commit import outside_inference_mode


class Room(NamedTuple):
    """Bytes that a runner or an exchange needs while its wave runs."""

    device: torch.device
    wave: int
    size: int
    lay_out: Callable[[torch.Tensor], None]  # takes the view that all steps will have
    turn: int = 0  # rooms of a wave that have different turns other than 0 are never needed at once
    rows: Any = None  # what `stacks` run on
    stacks: Sequence[Stacks] = ()


class Scratch:
    """One buffer for each device. Waves run in turn, so they reuse its bytes, and so do the temporaries of products.

    Between steps a buffer gives up its memory and keeps its views, so calls that are bound to those stay valid.
    """

    def __init__(self, runners: Sequence[Runner], lanes: int = 1, others: Sequence[Room] = ()) -> None:
        """`lanes` waves are in flight at once, and each needs bytes of its own."""
        self._lanes = lanes
        kernels = [each for each in runners if isinstance(each, KernelRunner) and (each.scratch_bytes or each.stacks)]
        self._views: dict[KernelRunner, torch.Tensor | None] = dict.fromkeys(kernels)
        self._rooms = [
            Room(k.work.device, k.members[0].wave, k.scratch_bytes, k.lay_out, 0, k, k.stacks) for k in kernels
        ]
        self._rooms += others
        self._buffers: list[tuple[torch.UntypedStorage, int]] = []

    def allocate(self) -> None:
        if not self._rooms:
            return
        if not self._buffers or any(each.is_stale(room.rows) for room in self._rooms for each in room.stacks):
            self._buffers = []
            with outside_inference_mode():
                self._lay_out()
        else:
            for buffer, size in self._buffers:
                buffer.resize_(size)
        for runner, view in self._views.items():
            runner.scratch = view

    def free(self) -> None:
        for buffer, _ in self._buffers:
            buffer.resize_(0)

    def _lay_out(self) -> None:
        used: Counter[tuple[torch.device, int, int]] = Counter()
        sizes, starts = Counter[torch.device](), []
        for device, wave, size, _, turn, *_ in self._rooms:  # those of turn 0 come first
            starts.append(used[device, wave, turn] + used[device, wave, 0] * bool(turn))
            used[device, wave, turn] += aligned(size)
            sizes[device] = max(sizes[device], starts[-1] + aligned(size))
        lanes = [room.wave % self._lanes for room in self._rooms]
        starts = [start + lane * sizes[r.device] for r, start, lane in zip(self._rooms, starts, lanes, strict=True)]
        sizes = Counter({device: size * (max(lanes) + 1) for device, size in sizes.items()})
        buffers = {device: torch.empty(size, dtype=torch.uint8, device=device) for device, size in sizes.items()}
        temporaries = Counter[torch.device]()
        for room, start in zip(self._rooms, starts, strict=True):
            room.lay_out(buffers[room.device][start : start + room.size])
            temporaries[room.device] = max(
                [temporaries[room.device], *(each.record(room.rows) for each in room.stacks)]
            )
        for device in +temporaries:  # their size follows from the views, and there is nothing in those to keep
            buffers[device].untyped_storage().resize_(0).resize_(sizes[device] + temporaries[device])
            buffers[device].resize_(sizes[device] + temporaries[device])
        for room in self._rooms:
            for each in room.stacks:
                each.bind(room.rows, buffers[room.device][sizes[room.device] :])
        self._views = {runner: runner.scratch for runner in self._views}
        self._buffers = [(each.untyped_storage(), len(each)) for each in buffers.values()]
