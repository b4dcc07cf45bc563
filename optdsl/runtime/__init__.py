"""What built optimizers run on. It imports torch, and nothing of the compiler."""

from optdsl.runtime.optimizer import RuleOptimizer

__all__ = ["RuleOptimizer"]
