"""Trains in each storage format, and compares the held-out loss with float32's and with that of other libraries.

python -m benchmarks.losses [--tasks pretrain finetune table] [--rules AdamW Lion Muon] [--seeds 1] [--steps N]

It downloads a model of 14M parameters. torchao and bitsandbytes take part if they are installed. Each finished run is
kept in the output file and not run again, so a comparison can be interrupted or extended.
"""

import argparse
import importlib.util
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.formats import FORMATS
from benchmarks.tasks import TASKS
from optdsl.optim import create_optimizer

COMPARED = [
    "fp32",
    "bf16",  # rounding to nearest is there to show what the others cure
    "bf16, stochastic, 8-bit state",
    "bf16, stochastic, 4-bit state",
    "bf16, kahan8, 4-bit state",
]
# Other libraries' AdamW. bitsandbytes has no stochastic rounding, so it gets float32 weights.
PEERS: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "torchao": ("AdamW4bit", torch.bfloat16, {"bf16_stochastic_round": True}),
    "bitsandbytes": ("AdamW8bit", torch.float32, {}),
}
_WEIGHT_DECAY = 0.01

Losses = dict[str, dict[str, dict[str, float]]]  # by task and rule, format and seed


def _optimizer(model: nn.Module, task: str, rule: str, form: str) -> torch.optim.Optimizer:
    """Every optimizer has its default betas, and the same groups."""
    rates = TASKS[task].rates
    settings: dict[str, Any] = {"lr": rates[rule], "weight_decay": _WEIGHT_DECAY}
    if form in PEERS:
        name, dtype, options = PEERS[form]
        groups = create_optimizer(model.to(dtype), rule, **settings).param_groups
        groups = [{key: group[key] for key in ("params", "weight_decay")} for group in groups]
        return getattr(importlib.import_module(f"{form}.optim"), name)(groups, **settings, **options)
    dtype, options = FORMATS[form]
    fallback = {"lr": rates["AdamW"]} if rule == "Muon" else None
    return create_optimizer(model.to(dtype), rule, fallback=fallback, **settings, **options)


def train(task: str, rule: str, form: str, seed: int, steps: int | None = None) -> float:
    """Runs with one seed share their first weights and batches. Only storage differs: the model computes in fp32."""
    torch.manual_seed(seed)
    steps = steps or TASKS[task].steps
    problem = TASKS[task].make(steps)
    model, optimizer = problem.model, _optimizer(problem.model, task, rule, form)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 0.5 + 0.5 * math.cos(math.pi * step / steps))
    )

    def loss(batch: torch.Tensor) -> torch.Tensor:
        weights = {name: param.float() for name, param in model.named_parameters()}
        result: torch.Tensor = torch.func.functional_call(model, weights, batch)
        return result

    model.train()
    for step, batch in enumerate(problem.batches):
        torch.manual_seed(seed * steps + step)  # a peer's rounding draws from the model's generator
        optimizer.zero_grad()
        torch.autograd.backward(loss(batch))
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return statistics.mean(loss(batch).item() for batch in problem.held_out)


def table(losses: Losses) -> str:
    lines = []
    for title, by_format in losses.items():
        lines.append(f"\n{title:<34}final loss   above fp32   by seed")
        for form, runs in by_format.items():
            shares = [runs[seed] / base - 1 for seed, base in by_format.get("fp32", {}).items() if seed in runs]
            above = f"{statistics.mean(shares):+13.2%}   {' '.join(map('{:+.2%}'.format, shares))}" if shares else ""
            lines.append(f"  {form:<32}{statistics.mean(runs.values()):10.4f}{above}")
    return "\n".join(lines)


def main() -> None:
    peers = [peer for peer in PEERS if importlib.util.find_spec(peer)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--rules", nargs="+", default=["AdamW", "Lion", "Muon"], choices=["AdamW", "Lion", "Muon"])
    parser.add_argument("--formats", nargs="+", default=COMPARED + peers, choices=[*FORMATS, *peers], metavar="FORMAT")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="in place of each task's own number")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/losses.json"))
    arguments = parser.parse_args()

    output = arguments.output
    output.parent.mkdir(parents=True, exist_ok=True)
    losses: Losses = json.loads(output.read_text()) if output.exists() else {}
    for seed, task, rule, form in itertools.product(
        range(arguments.seeds), arguments.tasks, arguments.rules, arguments.formats
    ):
        title = f"{task}, {rule}, {arguments.steps or TASKS[task].steps} steps"
        applies = rule in TASKS[task].rates and (form not in PEERS or rule == "AdamW")
        if applies and str(seed) not in losses.get(title, {}).get(form, {}):
            final = train(task, rule, form, seed, arguments.steps)
            losses.setdefault(title, {}).setdefault(form, {})[str(seed)] = final
            print(f"{title}, {form}, seed {seed}: {final:.4f}", flush=True)
            output.write_text(json.dumps(losses, indent=1))
    print(table(losses))


if __name__ == "__main__":
    main()
