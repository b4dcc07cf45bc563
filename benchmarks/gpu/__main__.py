"""Runs the GPU tests, times every rule, and writes one report as it goes. It needs no installation and no network.

make gpu                                   on the first GPU, in under ten minutes
make gpu ARGS="--rules AdamW Lamb --tests none"
make gpu ARGS=--rehearse                   the same on the CPU, in Triton's interpreter and on tiny tensors
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import optdsl_generated
import torch

from benchmarks.gpu import report
from benchmarks.gpu.workers import Phase, run_phase

_MOST_WORKERS = 8  # each holds a context on the GPU
_MOST_RACERS = 6  # each holds a whole model too


def _arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU; its times mean nothing")
    parser.add_argument("--rules", nargs="+", default=[], choices=optdsl_generated.__all__, metavar="RULE")
    parser.add_argument("--tests", default="", help="pytest's -k, or 'none'")
    parser.add_argument("--seconds", type=float, default=540, help="for the whole run; what does not fit is listed")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, _MOST_WORKERS))
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/gpu.md"))
    arguments = parser.parse_args(words)
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU; --rehearse runs everything on the CPU")
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    return arguments


def main(words: list[str] | None = None) -> int:
    """Returns 1 if anything failed. Running out of time is no failure."""
    start, arguments = time.monotonic(), _arguments(words)
    device = "cpu" if arguments.rehearse else "cuda"
    environment = os.environ | {"TRITON_INTERPRET": str(int(arguments.rehearse)), "OMP_NUM_THREADS": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else is installed stays out
    if arguments.rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        workers, rules = arguments.workers, arguments.rules
        # Each phase ends at its share of the time. Kernels are compiled side by side, but timed with nothing beside.
        phases = [
            Phase(report.TESTS, Path(folder), "checks", [device, arguments.tests], workers, 0.4),
            Phase(report.WARMING, Path(folder), "races", [device, "warm", *rules], min(workers, _MOST_RACERS), 0.5),
            Phase(report.RACES, Path(folder), "races", [device, "time", *rules], 1, 0.7),
            Phase(report.COMPILING, Path(folder), "speed", [device, "compile", *rules], workers, 0.8),
            Phase(report.SPEED, Path(folder), "speed", [device, "time", *rules], 1, 1.0),
        ][arguments.tests == "none" :]
        heading = report.heading(torch.device(device))

        def write() -> None:
            report.save(report.text(heading, phases, time.monotonic() - start), arguments.output)

        print(f"{heading}\nThe report grows in {arguments.output}.", flush=True)
        for phase in phases:
            run_phase(phase, environment, start + phase.share * arguments.seconds, write)
            print(report.summary(phase), flush=True)
        print(f"\n{arguments.output.read_text(encoding='utf-8')}")
        return int(any(phase.has_failed for phase in phases))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # workers have sessions of their own, so only unwinding ends them
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
