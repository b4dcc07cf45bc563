"""Takes all of a step's scratch before its first store, so that running out of memory changes nothing."""

from collections import Counter
from collections.abc import Sequence

import torch

from optdsl.runtime.backend.kernel_runner import KernelRunner
from optdsl.runtime.backend.recording import aligned
from optdsl.runtime.backend.runner import Runner
from optdsl.runtime.commit import outside_inference_mode


class Scratch:
    """One buffer for each device. Waves run in turn, so they reuse its bytes, and so do the temporaries of products.

    Between steps a buffer gives up its memory and keeps its views, so calls that are bound to those stay valid.
    """

    def __init__(self, runners: Sequence[Runner], lanes: int = 1) -> None:
        """`lanes` waves are in flight at once, and each needs bytes of its own."""
        self._lanes = lanes
        self._runners = [
            runner for runner in runners if isinstance(runner, KernelRunner) and (runner.scratch_bytes or runner.stacks)
        ]
        self._views: list[torch.Tensor] = []
        self._buffers: list[tuple[torch.UntypedStorage, int]] = []

    def take(self) -> None:
        if not self._runners:
            return
        if not self._buffers or any(each.is_stale(runner) for runner in self._runners for each in runner.stacks):
            self._views, self._buffers = [], []
            with outside_inference_mode():
                self._lay_out()
        else:
            for buffer, size in self._buffers:
                buffer.resize_(size)
        for runner, view in zip(self._runners, self._views, strict=True):
            runner.scratch = view

    def free(self) -> None:
        for buffer, _ in self._buffers:
            buffer.resize_(0)

    def _lay_out(self) -> None:
        used: Counter[tuple[torch.device, int]] = Counter()
        sizes, starts = Counter[torch.device](), []
        for runner in self._runners:
            device, wave = runner.work.device, runner.members[0].wave
            starts.append(used[device, wave])
            used[device, wave] += aligned(runner.scratch_bytes)
            sizes[device] = max(sizes[device], used[device, wave])
        lanes = [runner.members[0].wave % self._lanes for runner in self._runners]
        starts = [
            start + lane * sizes[r.work.device] for r, start, lane in zip(self._runners, starts, lanes, strict=True)
        ]
        sizes = Counter({device: size * (max(lanes) + 1) for device, size in sizes.items()})
        buffers = {device: torch.empty(size, dtype=torch.uint8, device=device) for device, size in sizes.items()}
        views, temporaries = [], Counter[torch.device]()
        for runner, start in zip(self._runners, starts, strict=True):
            device = runner.work.device
            views.append(buffers[device][start : start + runner.scratch_bytes].view(runner.dtype))
            runner.lay_out(views[-1])
            temporaries[device] = max([temporaries[device], *(each.record(runner) for each in runner.stacks)])
        for device in +temporaries:  # their size follows from the views, and there is nothing in those to keep
            buffers[device].untyped_storage().resize_(0).resize_(sizes[device] + temporaries[device])
            buffers[device].resize_(sizes[device] + temporaries[device])
        for runner in self._runners:
            for each in runner.stacks:
                each.bind(runner, buffers[runner.work.device][sizes[runner.work.device] :])
        self._views, self._buffers = views, [(each.untyped_storage(), len(each)) for each in buffers.values()]
