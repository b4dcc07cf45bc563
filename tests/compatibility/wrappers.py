"""Freezes checkpoints of Lookahead and Scout on 16-bit weights, in the middle of a period."""

import copy
import itertools

import torch

from optdsl import optim
from tests.compatibility.problem import SMALL, after, before, train, weights

PERIOD = 6  # the checkpoint falls inside the first period, and the steps after it end that period


def _record(wrapper, dtype, rounding):
    params = weights(SMALL, dtype)
    optimizer = getattr(optim, wrapper)(optim.AdamW(params, lr=0.01, backend="c", rounding=rounding), 0.5, PERIOD)
    run = {"wrapper": wrapper, "rounding": rounding, "weights": train(optimizer, params, before())}
    run["optimizer"] = copy.deepcopy(optimizer.state_dict())
    return run | {"later": train(optimizer, params, after())}


def write(release):
    cases = itertools.product(("Lookahead", "Scout"), ("bfloat16", "float16"), ("nearest", "stochastic", "kahan"))
    runs = {f"{kind} {dtype} {how}": _record(kind, getattr(torch, dtype), how) for kind, dtype, how in cases}
    torch.save(runs, release / "wrappers.pt")
