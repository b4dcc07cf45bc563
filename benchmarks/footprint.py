"""Measures the bytes per parameter that training holds at its peak: weights, gradients, state and temporaries.

python -m benchmarks.footprint [--rules AdamW Lion] [--formats "bf16, kahan8"] [--layers 24] [--width 1024]

The model is a stack of transformer layers, and its batch one token, so activations count for next to nothing. A figure
is the most that torch's allocator had handed out at any time, from before the model was made until the end of the second
step, as its profiler recorded that. Stepping in backward holds one gradient at a time, whose share falls with depth.
"""

import argparse
import itertools
import warnings
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.formats import FORMATS
from optdsl import optim


def _train(rule: str, dtype: torch.dtype, options: dict[str, Any], layers: int, width: int, in_backward: bool) -> int:
    """Returns the number of parameters."""
    model = torch.nn.Sequential(
        *(torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dtype=dtype, device="meta") for _ in range(layers))
    ).to_empty(device="cpu")
    for param in model.parameters():
        torch.nn.init.constant_(param, 1 / width)
    optimizer = getattr(optim, rule)(model.parameters(), **options)
    if in_backward:
        optim.step_in_backward(optimizer)
    for _ in range(2):
        model(torch.ones(1, width, dtype=dtype)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return sum(param.numel() for param in model.parameters())


def peak_per_parameter(rule: str, form: str, layers: int, width: int, in_backward: bool) -> float:
    with warnings.catch_warnings(action="ignore"):
        _train(rule, *FORMATS[form], 1, 64, in_backward)  # a kernel's self-check is no part of training
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            count = _train(rule, *FORMATS[form], layers, width, in_backward)
    events = (event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rules", nargs="+", default=["AdamW", "Lion"])
    parser.add_argument("--formats", nargs="+", default=list(FORMATS)[:-1], choices=FORMATS, metavar="FORMAT")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=1024)
    arguments = parser.parse_args()

    cases = list(itertools.product(arguments.rules, (False, True)))
    print(" " * 32, *(f"{'in backward' if in_backward else rule:>12}" for rule, in_backward in cases))
    for form in arguments.formats:
        peaks = (peak_per_parameter(rule, form, arguments.layers, arguments.width, each) for rule, each in cases)
        print(f"{form:32}", *(f"{peak:12.3f}" for peak in peaks), flush=True)


if __name__ == "__main__":
    main()
