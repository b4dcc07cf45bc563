"""Checks of the arguments that wrappers and schedulers take."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def explaining(spellings: Mapping[str, str]) -> Callable[[Constructor], Constructor]:
    """Makes a constructor answer an unknown keyword with its own. `spellings` maps other packages' names to ours."""

    def decorate(constructor: Constructor) -> Constructor:
        signature = inspect.signature(constructor)
        names = list(signature.parameters)[1:]

        @functools.wraps(constructor)
        def guarded(self: Any, /, *args: Any, **keywords: Any) -> None:
            for name in keywords:
                if name not in names:
                    hint = f"it is '{spellings[name]}' here" if name in spellings else f"it takes {', '.join(names)}"
                    raise TypeError(f"{type(self).__name__} has no argument '{name}': {hint}")
            constructor(self, *args, **keywords)

        guarded.__signature__ = signature  # type: ignore[attr-defined]  # `getfullargspec` does not unwrap
        return cast(Constructor, guarded)

    return decorate


def checked_optimizer(name: str, value: object) -> Optimizer:
    if isinstance(value, Optimizer):
        return value
    if isinstance(value, type):
        raise TypeError(f"{name} must be an optimizer, not the class {value.__name__}: pass {value.__name__}(params)")
    raise TypeError(f"{name} must be a torch.optim.Optimizer, not {type(value).__name__}")


def checked_inner(name: str, value: object) -> Optimizer:
    """An optimizer that a layer is to step."""
    if getattr(optimizer := checked_optimizer(name, value), "_must_be_outermost", False):
        kind = type(optimizer).__name__
        raise ValueError(f"{name} is a {kind}, which must be the outermost layer: write {kind}(...) around the rest")
    return optimizer


def checked_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """`value`, a Python or NumPy number or a tensor of one element, as a finite float from `low` to `high`."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) and low <= float(value) <= high:
        return float(value)
    allowed = f"a finite number of at least {low}" if high == math.inf else f"a number from {low} to {high}"
    raise ValueError(f"{name} must be {allowed}, not {value!r}")


def checked_count(name: str, value: object, low: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= low:
        return int(value)
    raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}")
