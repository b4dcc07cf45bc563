"""Trains the demo's language model in each storage format, and compares its held-out loss with fp32's.

python -m benchmarks.losses [--rules AdamW Lion Lamb] [--seeds 3] [--steps 400] [--jobs 2]
"""

import argparse
import itertools
import json
import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import optdsl_generated
import torch

from benchmarks.formats import FORMATS
from examples.demo import BATCH, Transformer, read_text

SETTINGS: dict[str, dict[str, Any]] = {
    "AdamW": {"lr": 2e-3, "weight_decay": 0.1},
    "Lion": {"lr": 4e-4, "betas": (0.9, 0.95), "weight_decay": 0.5},  # at 0.99 even fp32 trains unsteadily here
    "Lamb": {"lr": 1.5e-2, "weight_decay": 0.01},
}
# The default for bf16 is there to show what the others cure.
COMPARED = ["fp32", "bf16", "bf16, stochastic", "bf16, kahan", "fp32, 8-bit state", "bf16, stochastic, 8-bit state"]
_POINTS = 10

Curves = dict[str, dict[str, list[list[float]]]]  # by rule, format and seed


def train(rule: str, form: str, seed: int, steps: int) -> list[float]:
    """Runs with one seed share their first weights and batches. Only storage differs: the model computes in fp32."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (training, held_out), (dtype, options) = read_text(), FORMATS[form]
    model = Transformer().to(dtype)
    optimizer = getattr(optdsl_generated, rule)(model.parameters(), **SETTINGS[rule], **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 0.5 + 0.5 * math.cos(math.pi * step / steps))
    )

    def loss(windows: torch.Tensor) -> torch.Tensor:
        weights = {name: param.float() for name, param in model.named_parameters()}
        result: torch.Tensor = torch.func.functional_call(model, weights, windows)
        return result

    curve = []
    for step, batch in enumerate(torch.randint(len(training), (steps, BATCH)), 1):
        optimizer.zero_grad()
        torch.autograd.backward(loss(training[batch]))
        optimizer.step()
        schedule.step()
        if step * _POINTS % steps < _POINTS:
            with torch.no_grad():
                curve.append(loss(held_out).item())
    print(f"{rule}, {form}, seed {seed}: {curve[-1]:.4f}", flush=True)
    return curve


def excess(runs: list[list[float]], baseline: list[list[float]], point: int) -> list[float]:
    return [run[point] / base[point] - 1 for run, base in zip(runs, baseline, strict=True)]


def table(curves: Curves) -> str:
    lines = []
    for rule, by_format in curves.items():
        lines.append(f"\n{rule:<34}final loss   above fp32   by seed")
        for form, runs in by_format.items():
            shares = excess(runs, by_format["fp32"], -1)
            final = statistics.mean(run[-1] for run in runs)
            by_seed = " ".join(f"{share:+.2%}" for share in shares)
            lines.append(f"  {form:<32}{final:10.4f}{statistics.mean(shares):+13.2%}   {by_seed}")
    return "\n".join(lines)


def save_plot(curves: Curves, steps: int, output: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(curves), 5.6), layout="constrained")
    grid = figure.subplots(2, len(curves), sharex=True, sharey="row", squeeze=False)
    places = [steps * (point + 1) // _POINTS for point in range(_POINTS)]
    for (rule, by_format), above, below in zip(curves.items(), *grid, strict=True):
        for form, runs in by_format.items():
            style: dict[str, Any] = {"color": "black", "linestyle": "--", "zorder": 3} if form == "fp32" else {}
            above.plot(places, [statistics.mean(losses) for losses in zip(*runs, strict=True)], label=form, **style)
            shares = [100 * statistics.mean(excess(runs, by_format["fp32"], point)) for point in range(_POINTS)]
            below.plot(places, shares, **style)
        above.set_title(rule)
        below.set_xlabel("step")
        below.axhspan(-1, 1, color="0.92", zorder=0)
    grid[0][0].set_ylabel("held-out loss,\nmean of the seeds")
    grid[1][0].set_ylabel("above fp32, %\n(grey: within 1%)")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(output, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rules", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads(), help="runs at once, a thread each")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/losses"), help="for .json and .png")
    arguments = parser.parse_args()
    if arguments.steps < _POINTS:
        parser.error(f"--steps must be at least {_POINTS}")

    curves: Curves = {rule: {form: [] for form in COMPARED} for rule in arguments.rules}
    cases = list(itertools.product(range(arguments.seeds), arguments.rules, COMPARED))
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(train, rule, form, seed, arguments.steps) for seed, rule, form in cases]
        for (_, rule, form), run in zip(cases, runs, strict=True):
            curves[rule][form].append(run.result())
    print(table(curves))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.with_suffix(".json").write_text(json.dumps(curves, indent=1))
    save_plot(curves, arguments.steps, arguments.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
