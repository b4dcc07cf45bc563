"""Times AdamW with a parameter group for each tensor, as layer-wise rates make, beside torch's fused step.

python -m benchmarks.groups [--workload small] [--device cuda]
"""

import argparse
from typing import Any

import torch

from benchmarks import report
from benchmarks.timing import Contender, race
from benchmarks.workloads import WORKLOADS, Model
from optdsl.optim import AdamW


def contender(name: str, cls: Any, model: Model, *, layer_wise: bool, scheduled: bool, **options: Any) -> Contender:
    rates = [1e-3 * 0.999**index for index in range(len(model.params))]
    groups = [{"params": [param], "lr": lr} for param, lr in zip(model.params, rates, strict=True)]
    optimizer = cls(groups if layer_wise else model.params, **options)

    def prepare() -> None:
        for group in optimizer.param_groups if scheduled else ():
            group["lr"] *= 0.9999
        model.new_gradients()

    return Contender(name, optimizer.step, prepare)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", default="small", choices=WORKLOADS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=10.0)
    arguments = parser.parse_args()

    model = Model(WORKLOADS[arguments.workload], torch.float32, arguments.device)
    many = f"{len(model.params):,} groups"
    contenders = [
        contender("one group", AdamW, model, layer_wise=False, scheduled=False),
        contender(many, AdamW, model, layer_wise=True, scheduled=False),
        contender(f"{many}, new rates at each step", AdamW, model, layer_wise=True, scheduled=True),
        contender(f"torch's fused, {many}", torch.optim.AdamW, model, layer_wise=True, scheduled=False, fused=True),
    ]
    for each in contenders:
        each.timed(arguments.device)
    race(contenders, arguments.device, arguments.seconds)
    print(report.machine(arguments.device))
    for each in contenders:
        print(f"{each.name:<40}{1e3 * each.median:8.2f} ms{contenders[-1].median / each.median:7.1f} times as fast")


if __name__ == "__main__":
    main()
