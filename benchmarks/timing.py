"""Times contenders in turn, so that whatever else the machine does falls on all of them alike."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

_FEWEST_ROUNDS = 3


@dataclass
class Contender:
    name: str
    step: Callable[[], object]
    prepare: Callable[[], None]
    kind: str = "peer"  # or "ours", "limit", "compiled"
    first_seconds: float | None = None
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The distance between the quartiles, as a share of the median."""
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return (high - low) / self.median

    def timed(self, device: torch.device) -> float:
        self.prepare()
        start = clock(device)
        self.step()
        seconds = clock(device) - start
        self.first_seconds = self.first_seconds or seconds
        return seconds


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def race(contenders: list[Contender], device: torch.device, seconds: float) -> None:
    """Each has had its first step. Rounds go on for about `seconds`."""
    start, rounds = time.perf_counter(), 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() - start < seconds:
        for contender in contenders:
            contender.seconds.append(contender.timed(device))
        rounds += 1


def peak_bytes(contender: Contender, device: torch.device) -> int | None:
    """How far a step takes memory above what is held between steps. None where the system cannot say."""
    contender.prepare()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        contender.step()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed temporaries would count as held
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    except (OSError, AttributeError):
        return None
    before = _resident("VmRSS")
    contender.step()
    return max(_resident("VmHWM") - before, 0)


def _resident(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
