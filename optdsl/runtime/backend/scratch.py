"""Takes all of a step's scratch before its first store, so that running out of memory changes nothing."""

from collections import Counter
from collections.abc import Sequence

import torch

from optdsl.runtime.backend.kernel_runner import KernelRunner
from optdsl.runtime.backend.runner import Runner

_ALIGNMENT = 512  # bytes, as torch's allocator for a GPU aligns


class Scratch:
    """Each kernel runner's place in one buffer for each device. Waves run in turn, so they reuse the same bytes."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._places: list[tuple[KernelRunner, slice]] = []
        self._sizes: dict[torch.device, int] = {}
        used: Counter[tuple[torch.device, int]] = Counter()
        for runner in runners:
            if isinstance(runner, KernelRunner) and (size := runner.tables.scratch_size * runner.dtype.itemsize):
                device, wave = runner.work.device, runner.members[0].wave
                self._places.append((runner, slice(used[device, wave], used[device, wave] + size)))
                used[device, wave] += -(-size // _ALIGNMENT) * _ALIGNMENT
                self._sizes[device] = max(self._sizes.get(device, 0), used[device, wave])

    def take(self) -> None:
        """Give each runner its part. `Runner.finish` frees it."""
        if self._places:
            buffers = {at: torch.empty(size, dtype=torch.uint8, device=at) for at, size in self._sizes.items()}
            for runner, place in self._places:
                runner.scratch = buffers[runner.work.device][place].view(runner.dtype)
