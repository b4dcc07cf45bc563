"""Keeps worker processes going until a deadline. One that crashes or hangs loses one task, and another takes over."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu.ledger import FAILED, OUT_OF_TIME, Ledger

PATIENCE = 120  # seconds for one task
_ROOT = Path(__file__).parents[2]


@dataclass
class Phase:
    """Workers that run `python -m benchmarks.gpu.<module> <folder> <arguments>`."""

    title: str
    parent: Path
    module: str
    arguments: list[str]
    workers: int
    share: float  # of the run's time, at which it ends
    errors: list[str] = field(default_factory=list)  # of workers that ended outside any task
    has_ended: bool = False

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.parent / self.title)

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", f"benchmarks.gpu.{self.module}", str(self.ledger.folder), *self.arguments]

    @property
    def has_failed(self) -> bool:
        return bool(self.errors) or any(result and result["outcome"] == FAILED for _, result in self.ledger.results())


class _Worker:
    def __init__(self, phase: Phase, environment: Mapping[str, str], number: int) -> None:
        self._log = phase.ledger.folder / f"{number}.log"
        paths = [str(_ROOT), str(_ROOT / "generated"), *filter(None, [environment.get("PYTHONPATH")])]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                phase.command,
                env={**environment, "PYTHONPATH": os.pathsep.join(paths)},
                cwd=_ROOT,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that its compilers end with it
            )

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def last_words(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()[-20:]
        return "\n".join([*lines, f"The process ended with status {self.process.returncode}."])


def run_phase(phase: Phase, environment: Mapping[str, str], deadline: float, on_progress: Callable[[], None]) -> None:
    ledger = phase.ledger
    ledger.folder.mkdir()
    started = [_Worker(phase, environment, number) for number in range(phase.workers)]
    alive = list(started)
    try:
        while alive and time.monotonic() < deadline:
            time.sleep(0.25)
            for worker in list(alive):
                has_ended, task = worker.process.poll() is not None, ledger.running(worker.process.pid)
                if task and (has_ended or task[1] > PATIENCE):
                    worker.stop()
                    why = worker.last_words() if has_ended else f"It had not ended after {PATIENCE} s."
                    ledger.record(task[0], {"outcome": FAILED, "detail": why})
                    started.append(_Worker(phase, environment, len(started)))
                    alive[alive.index(worker)] = started[-1]
                elif has_ended:
                    alive.remove(worker)
                    if worker.process.returncode and worker.last_words() not in phase.errors:
                        phase.errors.append(worker.last_words())
            on_progress()
    finally:
        for worker in started:
            worker.stop()
            if task := ledger.running(worker.process.pid):
                ledger.record(task[0], {"outcome": OUT_OF_TIME})
        phase.has_ended = True
        on_progress()


def end_if_the_device_is_lost(device: str, detail: str) -> None:
    """For a worker whose task has failed. After a bad access every later call fails too, so it needs a successor."""
    import torch

    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        print(detail, file=sys.__stderr__, flush=True)
        os._exit(1)
