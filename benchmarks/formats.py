"""Times AdamW's storage formats and fused clipping on GPT-2's shapes, as ratios to torch's fused fp32 step.

python -m benchmarks.formats [--rule AdamW] [--formats "bf16, kahan8"] [--channels-last] [--device cuda]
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
    "bf16": (torch.bfloat16, {"rounding": "nearest"}),
    "fp16": (torch.float16, {"rounding": "nearest"}),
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


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 2:
        return tensor.T.contiguous().T
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rule", default="AdamW")
    parser.add_argument("--workload", default="gpt2", choices=WORKLOADS)
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS, metavar="FORMAT")
    parser.add_argument("--channels-last", action="store_true", help="for convolutions; matrices are transposed")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=15.0)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/formats"))
    arguments = parser.parse_args()

    device, backend = arguments.device, "c" if arguments.device.type == "cpu" else "triton"
    dtypes = {torch.float32, *(FORMATS[name][0] for name in arguments.formats)}
    place = _channels_last if arguments.channels_last else torch.Tensor.contiguous
    models = {dtype: Model(WORKLOADS[arguments.workload], dtype, device, place) for dtype in dtypes}
    contenders = []
    for name in arguments.formats:
        dtype, options = FORMATS[name]
        contenders.append(ours(name, arguments.rule, models[dtype], backend, **options)[0])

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
    rows = [report.row(case, contender, contenders[-2], peak=peak_bytes(contender, device)) for contender in contenders]
    print(report.machine(device), report.table(rows), sep="\n")
    report.save_json(rows, device, arguments.output)


if __name__ == "__main__":
    main()
