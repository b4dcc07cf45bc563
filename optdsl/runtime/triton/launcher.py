"""Loads the Triton kernels for a bucket, and launches them."""

from optdsl.runtime.kernels.runner import UnavailableError
from optdsl.runtime.runner import Work

FLAT_BLOCK = 4096


def load(work: Work) -> None:
    raise UnavailableError("not written")
