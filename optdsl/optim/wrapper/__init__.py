"""Optimizers that wrap any other optimizer."""

from optdsl.optim.wrapper.lookahead import Lookahead
from optdsl.optim.wrapper.sam import SAM
from optdsl.optim.wrapper.scout import Scout

__all__ = ["SAM", "Lookahead", "Scout"]
