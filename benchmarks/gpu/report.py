"""Writes what the phases have found so far, as Markdown."""

import platform
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.gpu.ledger import FAILED, OUT_OF_TIME, PASSED, SKIPPED, Result
from benchmarks.gpu.workers import Phase
from benchmarks.report import machine

TESTS, WARMING, RACES, COMPILING, SPEED = "Tests", "Warming", "Races", "Compiling", "Speed"
_MOST_DETAILS = 12  # failures that are shown in full, of each phase
_LEGEND = """\
Medians in ms, each as *device / host*. The device's time is between CUDA events, with the whole step queued beforehand.
The host's is until `step` returns. A `*` means that the host could not get ahead, so the device's time includes gaps.
*Of copy* is the time of a device copy of the bytes that our sweeps move, over ours. The aim is 90%.
The peer is torch's class of the same name, or else its AdamW. One without `foreach` has its only form in that column.

| rule, workload, format | MB | ours | of copy | peer | fused | foreach |
|---|---|---|---|---|---|---|"""

_RACE_LEGEND = """\
Whole steps in ms, from an idle device to an idle device, with TF32 allowed: a median, or the mean over a period of ten
for a rule with refreshes. *Host* is the time until `step` returns. *Peak* is the GPU's bytes for each weight, above
weights and gradients. *Against ours* is the entry's time over optdsl's.

| rule | workload | package | wall | host | peak | against ours |
|---|---|---|---|---|---|---|"""


def heading(device: torch.device) -> str:
    # The distribution's name differs between CUDA and ROCm builds.
    triton = ", ".join(
        f"{name} {metadata.version(name)}" for name in metadata.packages_distributions().get("triton", ())
    )
    title = "A GPU run" if device.type == "cuda" else "A rehearsal on the CPU, whose times mean nothing"
    hardware = machine(torch.device("cpu")).partition(",")[0]
    hardware = f"{torch.cuda.get_device_name(device)} beside {hardware}" if device.type == "cuda" else hardware
    software = f"torch {torch.__version__}, {triton or 'no Triton'}, Python {platform.python_version()}"
    return f"# {title}\n\n{hardware}, {software}"


def _outcomes(phase: Phase) -> list[tuple[str, Result]]:
    missing = {"outcome": OUT_OF_TIME if phase.has_ended and not phase.errors else "not run"}
    return [(name, result or missing) for name, result in phase.ledger.results()]


def summary(phase: Phase) -> str:
    counts = Counter(result["outcome"] for _, result in _outcomes(phase))
    parts = [f"{count} {outcome}" for outcome, count in counts.items()] + ["a worker could not run"] * bool(
        phase.errors
    )
    return f"{phase.title}: {', '.join(parts) or (OUT_OF_TIME if phase.has_ended else 'not begun')}"


def _cell(timing: Result | None) -> str:
    if timing is None:
        return "-"
    return f"{1e3 * timing['device']:.3f}{'' if timing['host_was_ahead'] else '*'} / {1e3 * timing['host']:.3f}"


def _row(name: str, result: Result) -> str:
    size, share = "-", "-"
    if copy := result.get("copy"):
        size, share = f"{result['bytes'] / 1e6:.1f}", f"{copy['device'] / result['ours']['device']:.0%}"
    peers = map(_cell, (result.get("fused"), result.get("foreach")))
    return f"| {' | '.join([name, size, _cell(result['ours']), share, result['peer'], *peers])} |"


def _race_rows(results: dict[str, Result]) -> Iterator[str]:
    """Each is named by its rule, workload and package, as the first three cells."""
    for name, result in results.items():
        ours = results.get(f"{name.rpartition(' | ')[0]} | optdsl")
        ratio = f"{result['wall'] / ours['wall']:.2f}" if ours else "-"
        yield f"| {name} | {1e3 * result['wall']:.2f} | {1e3 * result['host']:.2f} | {result['peak']:.2f} | {ratio} |"


def _quoted(detail: str) -> str:
    return "\n".join(f"    {line}" for line in detail.splitlines()[-30:])


def _section(phase: Phase) -> list[str]:
    outcomes, paragraphs = _outcomes(phase), list(map(_quoted, phase.errors))
    if phase.title == SPEED and (rows := [_row(name, r) for name, r in outcomes if r["outcome"] == PASSED]):
        paragraphs.append("\n".join([_LEGEND, *rows]))
    if phase.title == RACES:
        if passed := {name: result for name, result in outcomes if result["outcome"] == PASSED}:
            paragraphs.append("\n".join([_RACE_LEGEND, *_race_rows(passed)]))
        broken = ((name, result) for name, result in outcomes if result["outcome"] == SKIPPED and "detail" in result)
        paragraphs += [f"A peer failed, `{name}`: {result['detail'].splitlines()[-1]}" for name, result in broken]
    for count, (name, result) in enumerate(each for each in outcomes if each[1]["outcome"] == FAILED):
        paragraphs += [f"Failed: `{name}`", *[_quoted(result["detail"])] * (count < _MOST_DETAILS)]
    for outcome in SKIPPED, OUT_OF_TIME:
        # A test's cases are counted, not listed.
        if names := Counter(name.partition("[")[0] for name, result in outcomes if result["outcome"] == outcome):
            listed = (f"`{name}`" + f" ({count})" * (count > 1) for name, count in names.items())
            paragraphs.append(f"{outcome.capitalize()}: {', '.join(listed)}")
    return [f"## {phase.title}", *paragraphs] if paragraphs else []


def text(heading: str, phases: list[Phase], seconds: float) -> str:
    """The summary comes last, where the end of a log shows it."""
    state = "Ended" if all(phase.has_ended for phase in phases) else "Still running"
    lines = "\n".join([*(f"- {summary(phase)}" for phase in phases), f"- {state} after {seconds:.0f} s"])
    return "\n\n".join([heading, *(part for phase in phases for part in _section(phase)), "## Summary", lines]) + "\n"


def save(content: str, path: Path) -> None:
    """Whole or not at all, since the run may be cut off at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f".{path.name}.draft")).write_text(content, encoding="utf-8")
    draft.replace(path)
