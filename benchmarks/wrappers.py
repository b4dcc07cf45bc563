"""What Lookahead and Scout cost on GPT-2's shapes, in time and in memory. Run it on a quiet machine.

python -m benchmarks.wrappers [--workload gpt2] [--periods 3] [--device cpu]
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from benchmarks.timing import clock
from benchmarks.workloads import WORKLOADS
from optdsl.optim import AdamW
from optdsl.optim.wrapper import Lookahead, Scout

PERIOD = 6
SYNC_RATE = 0.1


class StackingScout:
    """Scout as its definition reads and as Holocron computes it: a stack of the weights that grows at every step."""

    def __init__(self, base: Optimizer) -> None:
        self.base = base
        self.params = base.param_groups[0]["params"]
        self.stacks = [param.detach().clone()[None] for param in self.params]

    @torch.no_grad()
    def step(self) -> None:
        self.base.step()
        for index, param in enumerate(self.params):
            self.stacks[index] = torch.cat([self.stacks[index], param[None]])
        if len(self.stacks[0]) <= PERIOD:
            return
        means = []
        for stack in self.stacks:
            updates = stack.diff(dim=0)
            farthest = (updates - updates.mean(0)).abs().max(0).values
            means.append((updates.std(0) / farthest).nanmean())
        rate = max(1 - torch.stack(means).nanmean().item(), SYNC_RATE)
        for index, param in enumerate(self.params):
            self.stacks[index] = self.stacks[index][:1].lerp(param, rate)
            param.copy_(self.stacks[index][0])


def seconds_per_step(step: Callable[[], object], base: Optimizer, periods: int) -> tuple[float, float]:
    """The time in the base's step and the time around it, each averaged over a period, in the median period."""
    params = base.param_groups[0]["params"]
    device = params[0].device
    marks: list[float] = []
    hooks = [
        base.register_step_pre_hook(lambda *_: marks.append(clock(device))),
        base.register_step_post_hook(lambda *_: marks.append(clock(device))),
    ]
    inside, around = [], []
    # The first period allocates, and is not counted.
    for _ in range(1 + periods):
        marks.clear()
        start = clock(device)
        for _ in range(PERIOD):
            step()
        whole = clock(device) - start
        inside.append(sum(marks[1::2]) - sum(marks[::2]))
        around.append(whole - inside[-1])
        # With the same gradient throughout, AdamW's updates would hardly vary.
        for param in params:
            param.grad.neg_()
    for hook in hooks:
        hook.remove()
    return statistics.median(inside[1:]) / PERIOD, statistics.median(around[1:]) / PERIOD


def state_bytes(optimizer: Optimizer) -> int:
    entries = optimizer.state_dict()["state"].values()
    return sum(value.nbytes for entry in entries for value in entry.values() if isinstance(value, Tensor))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", default="gpt2", choices=WORKLOADS)
    parser.add_argument("--periods", type=int, default=3)
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    params = [0.02 * torch.randn(shape, device=args.device) for shape in WORKLOADS[args.workload]]
    for param in params:
        param.requires_grad_().grad = torch.randn_like(param)
    count, size = sum(param.numel() for param in params), sum(param.nbytes for param in params)
    base = AdamW(params)
    print(f"{count / 1e6:.0f}M parameters on {args.device}, {torch.get_num_threads()} threads, period {PERIOD}")

    costs = {}
    for wrap in (Lookahead, Scout):
        wrapper = wrap(base, SYNC_RATE, PERIOD)
        inside, costs[wrap] = seconds_per_step(wrapper.step, base, args.periods)
        copies = (state_bytes(wrapper) - state_bytes(base)) / size
        print(
            f"{wrap.__name__}: {1e3 * costs[wrap]:.1f} ms a step, {costs[wrap] / inside:.0%} on top of AdamW's "
            f"{1e3 * inside:.1f} ms ({', '.join(sorted(base.backends_used))}); {copies:.2f} copies of the parameters"
        )
        del wrapper
    _, stacking = seconds_per_step(StackingScout(base).step, base, args.periods)
    print(f"Stacking the updates: {1e3 * stacking:.1f} ms a step; Scout takes {costs[Scout] / stacking:.3f} of that")


if __name__ == "__main__":
    main()
