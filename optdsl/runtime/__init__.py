"""What built optimizers run on. It imports torch, and nothing of the compiler."""

from optdsl.runtime.c import forks as _forks  # noqa: F401  (it must see forks from before the first C step)
from optdsl.runtime.optimizer import RuleOptimizer

__all__ = ["RuleOptimizer"]
