"""Freezes checkpoints of `create_optimizer`, on models whose assignment differs from release to release."""

import copy
import functools

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from optdsl import optim


class Conv1D(nn.Module):
    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.randn(nx, nf))


def blocks(bias=True):
    return nn.ModuleList(nn.Sequential(nn.Linear(4, 8, bias), nn.GELU(), nn.Linear(8, 4, bias)) for _ in range(2))


def early_head():
    return nn.ModuleDict({"embed": nn.Embedding(7, 4), "head": nn.Linear(4, 7), "blocks": blocks()})


def transposed():
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), Conv1D(8, 4), Conv1D(4, 8), nn.Linear(4, 7))


def head_before_a_block():
    parts = {"first": nn.Linear(4, 4, False), "head": nn.Linear(4, 3, False)}
    return nn.ModuleDict(parts | {"conv": nn.Sequential(nn.Conv1d(4, 4, 3, bias=False))})


OWN_RATE = {"*.bias": {"lr": 0.03, "state_dtype": torch.float64}}
# The model, a function that gives the rule, and the arguments.
CASES = {
    "another member": (early_head, lambda: "muon", {"max_grad_norm": 1.0, "overrides": OWN_RATE}),
    "transposed": (transposed, lambda: "normuon", {"lr": 2e-4}),
    "chunks": (transposed, lambda: "adammini", {"weight_decay": 0.1}),
    "rank": (early_head, lambda: "galore", {"rank": 2, "weight_decay": 0.1}),
    "plain fallback": (early_head, lambda: optim.Averaged(optim.Muon), {"average_decay": 0.5}),
    "single": (head_before_a_block, lambda: "muon", {}),
    "combined": (lambda: blocks(bias=False), lambda: "muon", {}),
    "Lookahead of Combined": (transposed, lambda: "muon", {}),
    "Lookahead of one": (early_head, lambda: "adammini", {}),
}
FOLDERS = {"nested": "plain fallback", "flattened": "rank"}


def _decay(step, *, rate):
    return rate**step


def start(case, **more):
    """A model, its optimizer, and a scheduler like the Trainer's."""
    make, rule, arguments = CASES[case]
    torch.manual_seed(0)
    model = make().double()
    optimizer = optim.create_optimizer(model, rule(), **{"lr": 0.02, "backend": "eager"} | arguments | more)
    optimizer = optim.Lookahead(optimizer, 0.5, 4) if case.startswith("Lookahead") else optimizer
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(_decay, rate=0.9))


def train(model, optimizer, scheduler, steps):
    for step in steps:
        for index, param in enumerate(model.parameters()):
            count = torch.arange(param.numel(), dtype=param.dtype).view_as(param)
            param.grad = (count.square() + 7 * step + index).sin() * (1 + count / 8)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return copy.deepcopy(model.state_dict())


def write(release):
    runs = {}
    for case in CASES:
        model, optimizer, scheduler = run = start(case)
        runs[case] = {"weights": train(*run, range(3))}
        runs[case] |= copy.deepcopy({"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()})
        for layout in (layout for layout in FOLDERS if FOLDERS[layout] == case):
            options = StateDictOptions(flatten_optimizer_state_dict=layout == "flattened")
            saved = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
            dcp.save(saved, checkpoint_id=release / f"assignment_{layout}", no_dist=True)
        runs[case]["later"] = train(*run, range(3, 6))
    torch.save(runs, release / "assignments.pt")
