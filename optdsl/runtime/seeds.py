"""Chooses the seed of an optimizer that draws random numbers, and was given none."""

import zlib

import torch

from optdsl.runtime.distributed import engines
from optdsl.runtime.rule.description import Groups

UNCHOSEN = 2**53 - 1  # stands in the groups until all parameters are known

_given: dict[int, int] = {}  # the seeds of this process, by the number that torch's generator gave then


def default_seed(groups: Groups) -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # Replicas must agree, however each has seeded torch and whatever other optimizers it has made.
        return zlib.crc32(repr(engines.shapes_on_all_ranks(groups)).encode())
    # The generator only shows that a run is being repeated after `torch.manual_seed`, which then gets its seed again.
    return _given.setdefault(int(torch.randint(2**62, (), device="cpu")), len(_given))
