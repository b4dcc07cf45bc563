"""`optdsl check --run`: each back end against eager in float64, and through the contract suite."""

import importlib.util
import os
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Any

import click
import torch

from optdsl.cli.console import progress_bar, say
from optdsl.cli.doctor import probe
from optdsl.cli.rules import Chosen
from optdsl.compiler import operations as op
from optdsl.testing import Report, check_optimizer

_SHAPES = ((), (67,), (19, 35), (35, 19), (4, 3, 3, 3))
_STEPS = (20, 100, 1000)  # the first number that moves a weight is taken
# As shares of the distance moved. A product of bfloat16 matrices keeps about two digits.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3}
_BFLOAT16_TOLERANCE = 0.05
# Triton's interpreter is slow, and leaves garbage of its own. It gets the checks that turn on the kernel itself.
_INTERPRETED = {
    "checks": ("missing_gradients", "layouts", "dtypes", "non_finite", "resume"),
    "dtypes": (torch.float32, torch.bfloat16),
}

Weights = list[torch.Tensor]


def run_trials(rules: Sequence[Chosen], backends: Sequence[str]) -> bool:
    """`backends` must all run. If there are none, those at hand do."""
    places, passed = _places(backends), True
    for chosen in rules:
        cls = chosen.optimizer_class()
        shapes = [shape for shape in _SHAPES if not chosen.refusal(shape)]
        if not shapes:
            chosen.require_fit(_SHAPES[2])
        say(f"\n{chosen.title}", "bold")
        start = _run(cls, chosen, shapes, "eager", "cpu", torch.float64, steps=0)
        for steps in _STEPS:
            reference = _run(cls, chosen, shapes, "eager", "cpu", torch.float64, steps)
            if _length(reference, start) != 0:
                break
        if not all(weights.isfinite().all() for weights in reference):
            say(f"  FAILED  the weights are not finite after {steps} steps on random gradients, in float64", "red")
            passed = False
            continue
        for backend, device in places:
            title = f"{backend} on {device}" + " (interpreted)" * ((backend, device) == ("triton", "cpu"))
            with progress_bar() as progress:
                progress.add_task(f"  {title}", total=None)
                verdicts = _try_backend(cls, chosen, shapes, backend, device, steps, start, reference)
            for ok, text in verdicts:
                say(f"  {'ok' if ok else 'FAILED':<6}  {title}: {text}", "" if ok else "red")
                passed &= ok
    return passed


def _places(demanded: Sequence[str]) -> list[tuple[str, str]]:
    """The back ends at hand, with their devices."""
    has_gpu = torch.cuda.is_available()
    if not has_gpu and importlib.util.find_spec("triton"):
        os.environ.setdefault("TRITON_INTERPRET", "1")
    places = []
    for backend, device in (("eager", "cpu"), ("c", "cpu"), ("triton", "cuda" if has_gpu else "cpu")):
        if demanded and backend not in demanded:
            continue
        if (obstacle := probe(backend, device)) is None:
            places.append((backend, device))
        elif demanded:
            raise click.ClickException(f"cannot run {backend}: {obstacle}")
        else:
            say(f"Left out {backend}: {obstacle}", "yellow")
    return places


def _run(
    cls: Any,
    chosen: Chosen,
    shapes: Sequence[tuple[int, ...]],
    backend: str,
    device: str,
    dtype: torch.dtype,
    steps: int,
) -> Weights:
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    params = [torch.nn.Parameter(draw(shape) / 8) for shape in shapes]
    optimizer = cls(params, **chosen.settings, **_demand(chosen, backend))
    for _ in range(steps):
        for param in params:
            param.grad = draw(tuple(param.shape))
        optimizer.step()
    for method in chosen.compiled.rule.methods[1:] if steps else ():
        getattr(optimizer, method.name)()
    return [param.detach().to("cpu", torch.float64) for param in params]


def _demand(chosen: Chosen, backend: str) -> dict[str, Any]:
    """A hyperparameter called `backend` hides the option."""
    return {} if "backend" in chosen.values else {"backend": backend}


def _length(tensors: Weights, others: Weights | None = None) -> float:
    differences = tensors if others is None else [a - b for a, b in zip(tensors, others, strict=True)]
    return float(torch.cat([tensor.flatten() for tensor in differences]).norm())


def _try_backend(
    cls: Any,
    chosen: Chosen,
    shapes: Sequence[tuple[int, ...]],
    backend: str,
    device: str,
    steps: int,
    start: Weights,
    reference: Weights,
) -> list[tuple[bool, str]]:
    moved, verdicts = _length(reference, start), list[tuple[bool, str]]()
    is_coarse = any(statement.op is op.BFLOAT16 for statement in chosen.compiled.rule.step.statements)
    for dtype, tolerance in _TOLERANCES.items():
        if (backend, dtype) == ("eager", torch.float64):
            continue
        name = str(dtype).removeprefix("torch.")
        try:
            error = _length(_run(cls, chosen, shapes, backend, device, dtype, steps), reference)
        except RuntimeError as failure:
            return [*verdicts, (False, str(failure))]
        # However little the weights move, each step rounds them.
        allowed = (_BFLOAT16_TOLERANCE if is_coarse else tolerance) * moved
        allowed += steps * torch.finfo(dtype).eps * _length(reference)
        share = f"{error / moved:.0e} of the distance moved" if moved else f"{error:g}"
        claim = f"is off eager float64 by {share}" if error else "equals eager float64"
        verdicts.append((error <= allowed, f"{name} {claim}"))
    scope: dict[str, Any] = _INTERPRETED if (backend, device) == ("triton", "cpu") else {}
    settings = chosen.settings | _demand(chosen, backend)
    if clashing := {name: settings.pop(name) for name in ("checks", "dtypes", "device") if name in settings}:
        cls = partial(cls, **clashing)  # the suite would take these hyperparameters for its own arguments
    report = check_optimizer(cls, device=device, **scope, **settings)
    return [*verdicts, (report.ok, _summary(report))]


def _summary(report: Report) -> str:
    passed = sum(result.status == "passed" for result in report.results)
    lines = [f"{passed} of {len(report.results)} contract checks passed"]
    for result in (result for result in report.results if result.status != "passed"):
        lines += [f"{result.status} {result.name}: {result.claim}", textwrap.indent(result.reason, "  ")]
    return "\n".join((lines[0], *(textwrap.indent(line, " " * 10) for line in lines[1:])))
