"""Checks that any PyTorch optimizer can be put through, with no test framework."""

from optdsl.testing._report import Report, Result
from optdsl.testing._suite import check_optimizer

__all__ = ["Report", "Result", "check_optimizer"]
