"""Times a step on the device with CUDA events, and on the host apart.

A clock around a step and a synchronisation adds the host's work before the first launch to the device's. So the device
is kept busy until the host has queued the whole step, and the events then see the step's own work alone.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

_FASTEST_CLOCK = 3e9  # cycles a second; a slower GPU only sleeps for longer
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30


class Timing(NamedTuple):
    """In seconds."""

    device: float
    host: float  # until `step` returns, on an idle device
    host_was_ahead: bool  # if not, the step waited for the device or filled its queue, and `device` includes gaps


class Contender(NamedTuple):
    step: Callable[[], object]
    prepare: Callable[[], None]


@dataclass(frozen=True)
class Stopwatch:
    cuda: Any  # `torch.cuda`, or a stand-in
    clock: Callable[[], float] = time.perf_counter

    def race(self, contenders: dict[str, Contender], seconds: float) -> dict[str, Timing]:
        """Each has had its first steps. They take turns for about `seconds`, so all meet the same clock rates."""
        rounds: dict[str, list[Timing]] = {name: [] for name in contenders}
        start = self.clock()
        for count in range(1, _MOST_ROUNDS + 1):
            for name, contender in contenders.items():
                rounds[name].append(self._once(contender))
            if count >= _FEWEST_ROUNDS and self.clock() - start > seconds:
                break
        return {name: _median(timings) for name, timings in rounds.items()}

    def _once(self, contender: Contender) -> Timing:
        contender.prepare()
        self.cuda.synchronize()
        begun = self.clock()
        contender.step()
        host = self.clock() - begun

        contender.prepare()
        start, end = self.cuda.Event(enable_timing=True), self.cuda.Event(enable_timing=True)
        self.cuda._sleep(int((1.5 * host + 5e-4) * _FASTEST_CLOCK))
        start.record()
        contender.step()
        end.record()
        was_ahead = not start.query()
        self.cuda.synchronize()
        return Timing(start.elapsed_time(end) / 1e3, host, was_ahead)


def _median(timings: list[Timing]) -> Timing:
    device, host, was_ahead = zip(*timings, strict=True)
    return Timing(statistics.median(device), statistics.median(host), statistics.median_low(was_ahead))


class Host:
    """Stands in for `torch.cuda` in a rehearsal: a device that has done its work by the time that a call returns."""

    class Event:
        def __init__(self, enable_timing: bool) -> None:
            self._time = 0.0

        def record(self) -> None:
            self._time = time.perf_counter()

        def query(self) -> bool:
            return True

        def elapsed_time(self, end: "Host.Event") -> float:
            return 1e3 * (end._time - self._time)

    def synchronize(self) -> None:
        pass

    def _sleep(self, cycles: int) -> None:
        pass
