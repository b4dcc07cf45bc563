"""What built optimizers run on. It imports torch, and nothing of the compiler."""

from typing import TYPE_CHECKING, NoReturn

from optdsl.runtime.c import forks as _forks  # noqa: F401  (it must see forks from before the first C step)
from optdsl.runtime.optimizer import RuleOptimizer

__all__ = ["RuleOptimizer"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        if name in ("v1", "v2"):  # the first thing that a package of 0.1 or 0.2 imports
            raise ImportError("this package was built by optdsl 0.2 or earlier: run `optdsl build` on its specs again")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
