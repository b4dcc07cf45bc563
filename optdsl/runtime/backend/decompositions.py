"""Decompositions that never raise. What cannot be decomposed, even in float64, has NaN for its results."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.params.shapes import Shape

Results = tuple[Tensor, ...]
OnFailure = Callable[[Tensor], None]  # takes a mask over the input's leading axes


@dataclass(frozen=True)
class Decomposition:
    """A function of a stack of matrices, and the shapes of its results for one. A vector of values is a row."""

    function: Callable[[Tensor], Results]
    shapes: tuple[Shape, ...]


def eigh(side: int) -> Decomposition:
    def function(x: Tensor) -> Results:
        values, vectors = torch.linalg.eigh(x)
        return values.unsqueeze(-2), vectors

    return Decomposition(function, ((1, side), (side, side)))


def qr(rows: int, cols: int) -> Decomposition:
    rank = min(rows, cols)
    return Decomposition(lambda x: tuple(torch.linalg.qr(x)), ((rows, rank), (rank, cols)))


def svd(rows: int, cols: int, rank: int) -> Decomposition:
    def function(x: Tensor) -> Results:
        u, values, vh = torch.linalg.svd(x, full_matrices=False)
        return u[..., :rank], values[..., None, :rank], vh[..., :rank, :]

    return Decomposition(function, ((rows, rank), (1, rank), (rank, cols)))


def decompose(x: Tensor, how: Decomposition, on_failure: OnFailure) -> Results:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.requires_grad:
        x = x.clone()  # the hook must not reach its other uses
        x.register_hook(_finite_or_zero)  # type: ignore[no-untyped-call]
    if x.is_meta or type(x) is not Tensor:  # it may have no values to look at
        return how.function(x)
    if torch.func.debug_unwrap(x) is not x:  # nor may it under the caller's `vmap`
        return _where_finite(how.function, x)
    # LAPACK would raise, for the whole stack. The sum rules that out in one pass.
    if not math.isfinite(x.detach().sum()) and not x.isfinite().all():
        return _where_finite(lambda finite: decompose(finite, how, on_failure), x)
    if results := _attempt(how, x):
        return results
    found = [_attempt(how, one) or _attempt(how, one.double()) for one in x.reshape(-1, *x.shape[-2:])]
    if not all(found):
        on_failure(torch.tensor([not results for results in found], device="cpu").view(x.shape[:-2]))
    parts = zip(*(results or [x.new_full(shape, torch.nan) for shape in how.shapes] for results in found), strict=True)
    return tuple(torch.stack([r.to(x.dtype) for r in each]).view(*x.shape[:-2], *each[0].shape) for each in parts)


def _is_finite(x: Tensor) -> Tensor:
    return x.isfinite().all(dim=(-2, -1), keepdim=True)


def _where_finite(function: Callable[[Tensor], Results], x: Tensor) -> Results:
    """The other matrices of the stack have NaN for their results."""
    is_finite = _is_finite(x)
    return tuple(result.where(is_finite, torch.nan) for result in function(x.where(is_finite, 0.0)))


def _finite_or_zero(gradient: Tensor | None) -> Tensor | None:
    """A matrix with equal eigenvalues, or without full rank, has vectors with no derivative."""
    return None if gradient is None else gradient.where(_is_finite(gradient), 0.0)


def _attempt(how: Decomposition, x: Tensor) -> Results:
    """Nothing, if it fails. Some libraries say so only by their results."""
    try:
        results = how.function(x)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return ()
    return () if any(math.isnan(r.detach().sum()) and r.isnan().any() for r in results) else results


class _DecomposeStack(torch.autograd.Function):
    """`decompose` for `torch.vmap`, under which it could not look at its results."""

    @staticmethod
    def forward(x: Tensor, how: Decomposition, on_failure: OnFailure) -> Results:
        """For an input that all of the stack share."""
        return decompose(x, how, lambda failed: on_failure(failed[None]))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved: autograd records the operations of `vmap` below."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, how: Decomposition, on_failure: OnFailure) -> tuple[Results, int]:
        return decompose(x.movedim(in_dims[0], 0), how, on_failure), 0


decompose_stack: Callable[[Tensor, Decomposition, OnFailure], Results] = _DecomposeStack.apply


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 products in float32, whatever the program allows for its model. TF32 corrupts factors."""
    settings: Any = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if (allowed := settings.fp32_precision) in ("none", "ieee"):
        yield
        return
    settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = "none"  # it may only have inherited its value, and must then go on doing so
        if settings.fp32_precision != allowed:
            settings.fp32_precision = allowed
