"""Trains a small Llama with each rule at a few rates, and reports the steps and seconds to one held-out loss.

python -m benchmarks.training [--rules AdamW SOAP] [--steps 400] [--jobs 2]

The text is the source of Python's standard library, as bytes. The goal is the first rule's best final loss.
"""

import argparse
import json
import multiprocessing
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optdsl.optim import create_optimizer

MODEL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
CONTEXT, BATCH, HELD_OUT, WARM_UP, _EVERY = 64, 32, 192, 30, 10
_BETAS = {"betas": (0.9, 0.95)}
_SHAMPOO = {"graft_type": 3, "moving_average_for_momentum": True, "decoupled_weight_decay": True, "nesterov": False}
SETTINGS: dict[str, dict[str, Any]] = {
    "AdamW": _BETAS,
    "Muon": {"adjust_lr_fn": "match_rms_adamw"},
    "SOAP": {},
    "Shampoo": _BETAS | _SHAMPOO | {"start_preconditioning_step": 10, "preconditioning_compute_steps": 10},
    "Kron": {},
}
FIRST_RATES = {"AdamW": 1e-3, "Muon": 4e-3, "SOAP": 2e-3, "Shampoo": 2e-3, "Kron": 1e-3}
_MOST_RATES = 7


@dataclass
class Run:
    rule: str
    lr: float
    state_bytes: float  # per parameter
    curve: list[tuple[int, float, float]]  # step, seconds of training so far, held-out loss

    def reach(self, goal: float) -> tuple[float, float] | None:
        """The step and the seconds at which the curve first crosses `goal`, between two of its points."""
        for (step, seconds, loss), after in zip(self.curve, self.curve[1:], strict=False):
            if after[2] <= goal < loss:
                share = (loss - goal) / (loss - after[2])
                return step + share * (after[0] - step), seconds + share * (after[1] - seconds)
        return None


def read_text() -> Tensor:
    """Windows that do not overlap, shuffled. A default run sees none twice."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    windows = text.unfold(0, CONTEXT, CONTEXT).long()
    return windows[torch.randperm(len(windows))]


def train(rule: str, lr: float, steps: int) -> Run:
    """All runs share their first weights and batches. The rate stays level, so that any step could be the last."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(0)
    text, model = read_text(), LlamaForCausalLM(LlamaConfig(**MODEL, use_cache=False))
    held_out, batches = text[:HELD_OUT], text[HELD_OUT:].split(BATCH)
    fallback = {"fallback": _BETAS | {"lr": lr}} if rule == "Muon" else {}
    optimizer = create_optimizer(model, rule, lr=lr, weight_decay=0.01, max_grad_norm=1.0, **SETTINGS[rule], **fallback)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1))
    curve, seconds = [], 0.0
    for step in range(steps + 1):
        if step % _EVERY == 0:
            with torch.no_grad():
                curve.append((step, seconds, model(held_out, labels=held_out).loss.item()))
        start, batch = time.perf_counter(), batches[step % len(batches)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds += time.perf_counter() - start
    state = (value for entries in optimizer.state_dict()["state"].values() for value in entries.values())
    size = sum(value.nbytes for value in state if torch.is_tensor(value)) / model.num_parameters()
    return Run(rule, lr, size, curve)


def best_runs(runs: list[Run]) -> tuple[float, list[Run]]:
    """The goal, and for each rule the run that is there first, or else ends lowest."""
    rules = list(dict.fromkeys(run.rule for run in runs))
    goal = min(run.curve[-1][2] for run in runs if run.rule == rules[0])

    def rank(run: Run) -> tuple[float, float]:
        return (run.reach(goal) or (torch.inf,))[0], run.curve[-1][2]

    return goal, [min((run for run in runs if run.rule == rule), key=rank) for rule in rules]


def untried_neighbours(runs: list[Run]) -> list[tuple[str, float]]:
    """Half and twice each rule's best rate, so that no rule is judged at an end of the rates tried."""
    tried = {(run.rule, run.lr) for run in runs}
    wanted = [(best.rule, best.lr * factor) for best in best_runs(runs)[1] for factor in (0.5, 2)]
    return [case for case in wanted if case not in tried]


def search(pool: ProcessPoolExecutor, rules: list[str], steps: int) -> list[Run]:
    runs: list[Run] = []
    cases = [(rule, FIRST_RATES[rule]) for rule in rules]
    while cases and len(runs) < _MOST_RATES * len(rules):
        for job in [pool.submit(train, rule, lr, steps) for rule, lr in cases]:
            runs.append(run := job.result())
            print(f"{run.rule}, lr {run.lr:g}: {run.curve[-1][2]:.4f} in {run.curve[-1][1]:.0f} s", flush=True)
        cases = untried_neighbours(runs)
    for rule, lr in cases:
        print(f"{rule} may not be at its best: lr {lr:g} was not tried")
    return runs


def table(goal: float, best: list[Run]) -> str:
    lines = [
        f"\nTo a held-out loss of {goal:.3f}:",
        f"  {'':10}{'lr':>8}{'steps':>8}{'seconds':>9}  last loss  state bytes",
    ]
    for run in best:
        steps, seconds = (f"{value:.0f}" for value in reached) if (reached := run.reach(goal)) else ("-", "-")
        lines.append(f"  {run.rule:10}{run.lr:8g}{steps:>8}{seconds:>9}{run.curve[-1][2]:11.3f}{run.state_bytes:13.1f}")
    return "\n".join(lines)


def save_plot(goal: float, best: list[Run], output: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for column, (axis, label) in enumerate(zip(axes, ("steps", "seconds, on one thread"), strict=True)):
        for run in best:
            title = f"{run.rule}, {run.state_bytes:.1f} bytes a parameter"
            axis.plot([point[column] for point in run.curve], [point[2] for point in run.curve], label=title)
        axis.axhline(goal, color="0.6", linestyle="--", zorder=0)
        axis.set_xlabel(label)
    axes[0].set(ylabel="held-out loss", ylim=(0.97 * min(run.curve[-1][2] for run in best), 1.5 * goal))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(output, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rules", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads(), help="runs at once, a thread each")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/training"), help="for .json and .png")
    arguments = parser.parse_args()
    if arguments.steps < _EVERY:
        parser.error(f"--steps must be at least {_EVERY}")

    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for warming in [pool.submit(train, rule, 1e-3, 2 * _EVERY + 1) for rule in arguments.rules]:
            warming.result()  # so that no timed run compiles a kernel
        runs = search(pool, arguments.rules, arguments.steps)
    goal, best = best_runs(runs)
    print(table(goal, best))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.with_suffix(".json").write_text(json.dumps(list(map(asdict, runs))))
    save_plot(goal, best, arguments.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
