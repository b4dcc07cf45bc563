"""How a check fails or is skipped, and the comparisons that decide it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# Of the largest update. It leaves room for an iteration in bfloat16; a misplaced element is off by a whole update.
_SHARE_OF_UPDATE = 0.1
# For a rule that magnifies rounding: how many times the measured effect is allowed, and at most what share of the
# distance moved. Standing still is off by the whole distance.
_TIMES_THE_DRIFT = 2
_MOST_OF_DISTANCE = 0.5


class FailedError(Exception):
    """The optimizer broke a check's claim."""


class SkippedError(Exception):
    """A check, or one case of it, does not apply to this optimizer."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise FailedError(otherwise)


def describe(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, FailedError) else f"raised {type(error).__name__}: {text}"


def require_error(action: Callable[[], object], naming: str = "") -> None:
    try:
        action()
    except (ValueError, TypeError, RuntimeError) as error:
        require(naming in str(error), f"the error does not name {naming!r}: {describe(error)}")
    else:
        raise FailedError("it was accepted")


def snapshot(value: Any) -> Any:
    """A copy of nested containers and their tensors, which later steps leave alone."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    return type(value)(map(snapshot, value)) if type(value) in (list, tuple) else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | list | tuple):
        return [t for item in (value.values() if isinstance(value, Mapping) else value) for t in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _difference(found: Any, expected: Any) -> str | None:
    """The path to the first difference."""
    if isinstance(found, Tensor) and isinstance(expected, Tensor):
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return f" ({found.dtype} {tuple(found.shape)}, not {expected.dtype} {tuple(expected.shape)})"
        if torch.equal(found, expected) or ((found == expected) | (found.isnan() & expected.isnan())).all():
            return None
        return ""
    if isinstance(found, list | tuple) and isinstance(expected, list | tuple):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if isinstance(found, Mapping) and isinstance(expected, Mapping):
        for key in {**found, **expected}:
            if (rest := _difference(found[key], expected[key]) if key in found and key in expected else "") is not None:
                return f"[{key!r}]{rest}"
        return None
    is_equal = isinstance(found, Tensor) == isinstance(expected, Tensor) and found == expected
    return None if is_equal or (found != found and expected != expected) else ""


def require_same(found: Any, expected: Any, otherwise: str) -> None:
    if (path := _difference(found, expected)) is not None:
        raise FailedError(f"{otherwise}, at {path}" if path else otherwise)


def went_elsewhere(found: Tensor, expected: Tensor, start: Tensor) -> bool:
    """Further than `is_close` allows for any rule."""
    ours, theirs, first = map(_wide, (found, expected, start))
    return bool((ours - theirs).norm() > _MOST_OF_DISTANCE * (theirs - first).norm())


def is_close(found: Tensor, expected: Tensor, start: Tensor, disturbed: Tensor | None = None) -> bool:
    """Whether weights that went from `start` to `found` and to `expected` differ by no more than rounding explains.

    `disturbed` is where the expected run ends if its state is moved by the roundings that `found` suffers. A sign or
    a division by a small number turns such a rounding into a whole update of a few elements.
    """
    if not found.numel():
        return True
    info = max(torch.finfo(found.dtype), torch.finfo(expected.dtype), key=lambda info: info.eps)
    ours, theirs, first = map(_wide, (found, expected, start))
    allowed = _SHARE_OF_UPDATE * (theirs - first).abs().max() + 4 * info.eps * (theirs.abs() + first.abs() + info.tiny)
    error = (ours - theirs).abs()
    if (error <= allowed).all():
        return True
    if disturbed is None:
        return False
    drift = _TIMES_THE_DRIFT * (_wide(disturbed) - theirs).abs()
    excess = (error - allowed).clamp(min=0)
    most = torch.minimum(drift.norm(), _MOST_OF_DISTANCE * (theirs - first).norm())
    return bool(excess.max() <= drift.max() and excess.norm() <= most)


def describe_gap(found: Tensor, expected: Tensor, start: Tensor) -> str:
    ours, theirs, first = map(_wide, (found, expected, start))
    return f"is {(ours - theirs).abs().max():.2g} off, and moved {(theirs - first).abs().max():.2g}"


def _wide(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().as_subclass(Tensor)
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
