"""Times AdamW's storage formats and fused clipping on GPT-2's shapes, beside torch's fused fp32 step.

python -m benchmarks.formats [--rule AdamW] [--device cuda]
"""

import argparse
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.speed import ours
from benchmarks.timing import Contender, peak_bytes, race
from benchmarks.workloads import WORKLOADS, Model

FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "bf16, stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
    "bf16, kahan": (torch.bfloat16, {"rounding": "kahan"}),
    "bf16, kahan8": (torch.bfloat16, {"rounding": "kahan8"}),
    "fp32, 8-bit state": (torch.float32, {"state_dtype": torch.int8}),
    "bf16, stochastic, 8-bit state": (torch.bfloat16, {"rounding": "stochastic", "state_dtype": torch.int8}),
    "bf16, kahan8, 8-bit state": (torch.bfloat16, {"rounding": "kahan8", "state_dtype": "int8"}),
    "fp32, 4-bit state": (torch.float32, {"state_dtype": "int4"}),
    "bf16, stochastic, 4-bit state": (torch.bfloat16, {"rounding": "stochastic", "state_dtype": "int4"}),
    "bf16, kahan8, 4-bit state": (torch.bfloat16, {"rounding": "kahan8", "state_dtype": "int4"}),
    "fp32, max_grad_norm": (torch.float32, {"max_grad_norm": 1.0}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rule", default="AdamW")
    parser.add_argument("--workload", default="gpt2", choices=WORKLOADS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=15.0)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/formats"))
    arguments = parser.parse_args()

    device, backend = arguments.device, "c" if arguments.device.type == "cpu" else "triton"
    models = {dtype: Model(WORKLOADS[arguments.workload], dtype, device) for dtype in {d for d, _ in FORMATS.values()}}
    contenders, memory = [], []
    for name, (dtype, options) in FORMATS.items():
        contender, optimizer = ours(name, arguments.rule, models[dtype], backend, **options)
        contenders.append(contender)
        state = sum(tensor.nbytes for entries in optimizer.state.values() for tensor in entries.values())
        memory.append(f"  {name:<42}{2 * dtype.itemsize + state / models[dtype].elements:9.2f}")

    model = models[torch.float32]
    theirs = torch.optim.AdamW(model.params, fused=True)

    def clip_then_step() -> None:
        torch.nn.utils.clip_grad_norm_(model.params, 1.0, foreach=True)
        theirs.step()

    contenders.append(Contender("torch's fused AdamW", theirs.step, model.new_gradients))
    contenders.append(Contender("clip_grad_norm_ and torch's fused AdamW", clip_then_step, model.new_gradients))
    for contender in contenders[-2:]:
        contender.timed(device)
    race(contenders, device, arguments.seconds)
    case = {"rule": arguments.rule, "workload": arguments.workload, "dtype": ""}
    rows = [report.row(case, contender, contenders[0], peak=peak_bytes(contender, device)) for contender in contenders]
    print(
        report.machine(device),
        report.table(rows),
        "\nbytes per parameter: weight, gradient and state",
        *memory,
        sep="\n",
    )
    report.save_json(rows, device, arguments.output)


if __name__ == "__main__":
    main()
