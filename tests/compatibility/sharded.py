"""Freezes a `torch.distributed.checkpoint` folder, written on two ranks under FSDP2."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from optdsl import optim
from tests.compatibility.problem import CODED, RELEASED_ROUNDING, SMALL, after, before, gradient, weights
from tests.compatibility.wrappers import PERIOD
from tests.distributed.problem import mesh, placed, whole
from tests.distributed.ranks import run_on_ranks

_OPTIONS = {"backend": "c", "rounding": RELEASED_ROUNDING}


def _adamw(params, **options):
    return optim.AdamW(params, lr=0.01, **_OPTIONS | options)


def _combined(params):
    first = optim.Scout(optim.Lamb(params[:1], lr=0.01, **_OPTIONS), 0.1, PERIOD)
    return optim.Combined(first, optim.Lookahead(_adamw(params[1:]), 0.25, PERIOD), max_grad_norm=1.0)


_UNEVEN = [SMALL[0], SMALL[2]]
# Shapes, dtype, and how to make the optimizer. Files of earlier releases depend on them: add, and change nothing.
CASES = {
    "8 bits and kahan": (CODED, torch.bfloat16, lambda p: _adamw(p, state_dtype=torch.int8, rounding="kahan")),
    "Prodigy": (_UNEVEN, torch.float64, lambda p: optim.Prodigy(p, d0=1e-3, **_OPTIONS)),
    "Scout kahan": (_UNEVEN, torch.bfloat16, lambda p: optim.Scout(_adamw(p, rounding="kahan"), 0.5, PERIOD)),
    "Combined": (_UNEVEN, torch.float32, _combined),
    "4 bits and kahan8": (CODED, torch.bfloat16, lambda p: _adamw(p, state_dtype="int4", rounding="kahan8")),
    "matrix state": (SMALL[:1], torch.float64, lambda p: optim.Monitored(optim.Kron)(p, lr=0.01, **_OPTIONS)),
}


def build(name):
    """A model and its optimizer, sharded if this process is a rank."""
    shapes, dtype, make = CASES[name]
    model = torch.nn.Module()
    for place, weight in enumerate(weights(shapes, dtype)):
        model.register_parameter(f"w{place}", torch.nn.Parameter(weight))
    if dist.is_initialized():
        fully_shard(model, mesh=mesh())
    return model, make(list(model.parameters()))


def checkpoint(model, optimizer):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))


def train(model, optimizer, steps):
    for step in steps:
        for place, param in enumerate(model.parameters()):
            param.grad = placed(gradient(param, place, step), param)
        optimizer.step()
        optimizer.zero_grad()
    return whole([param.detach() for param in model.parameters()])


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self):
        return None  # it would hold the folder's path on this machine


def _write_on_rank(release):
    built = {name: build(name) for name in CASES}
    for pair in built.values():
        train(*pair, before())
    saved = {name: checkpoint(*pair) for name, pair in built.items()}
    dcp.save(saved, storage_writer=_Writer(release / "sharded"))
    runs = {name: {"saved": whole(saved[name]), "later": train(*pair, after())} for name, pair in built.items()}
    if dist.get_rank() == 0:
        torch.save(runs, release / "sharded.pt")


def write(release):
    run_on_ranks(2, _write_on_rank, release=release)
