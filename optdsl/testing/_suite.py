"""Runs the checks in turn, and turns whatever they raise into results."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from optdsl.testing import _checkpoints, _company, _steps, _tensors
from optdsl.testing._report import Report, Result
from optdsl.testing._subject import DTYPES, Factory, Subject
from optdsl.testing._verdicts import SkippedError, describe

Check = Callable[[Subject], None]

_CHECKS: tuple[Check, ...] = (
    _steps.missing_gradients,
    _steps.closure,
    _steps.hyperparameters,
    _tensors.layouts,
    _tensors.dtypes,
    _tensors.moved_tensors,
    _steps.version_counter,
    _steps.refusals,
    _steps.non_finite,
    _checkpoints.resume,
    _checkpoints.loading,
    _checkpoints.portability,
    _checkpoints.copies,
    _company.schedulers,
    _company.grad_scaler,
    _company.memory,
)


def check_optimizer(
    cls: Factory,
    /,
    *,
    checks: Iterable[str] | None = None,
    dtypes: Iterable[torch.dtype] = DTYPES,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Report:
    """Put an optimizer through what training code does to one, on small tensors, and report each check.

    Shapes and dtypes that the constructor refuses with a `ValueError` are left out. If it refuses all, that is raised.

    Args:
        cls: An optimizer class, or any function from parameters and keywords to an optimizer.
        checks: The names of the checks to run. `None` is all.
        dtypes: The parameter dtypes to try. Checks that need only one take the first.
        device: Where the parameters are.
        kwargs: For `cls`. With `backend=`, a step on ordinary tensors that ran elsewhere is a failure.

    Example:
        >>> check_optimizer(torch.optim.SGD, checks=["closure"], lr=0.1).ok
        True
    """
    known = {check.__name__: check for check in _CHECKS}
    names = list(known) if checks is None else [checks] if isinstance(checks, str) else list(checks)
    if not names or any(name not in known for name in names):
        raise ValueError(f"checks must be some of {', '.join(known)}, but checks={names!r}")
    dtypes = tuple(dtypes)
    if not dtypes or any(dtype not in (*DTYPES, torch.complex128) for dtype in dtypes):
        raise ValueError(f"dtypes must be 16-, 32- or 64-bit floats or complex, but dtypes={dtypes!r}")
    with torch.inference_mode(False), torch.enable_grad():
        subject = Subject(cls, kwargs, dtypes, torch.device(device))
        results = tuple(_run(known[name], subject) for name in names)
    return Report(subject.name, results, frozenset(subject.backends_used))


def _run(check: Check, subject: Subject) -> Result:
    name, claim = check.__name__, (check.__doc__ or "").partition("\n")[0]
    subject.faults, subject.omissions = [], []
    # The caller's filters must not decide a result. A fall back to eager shows in `Report.backends_used`.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            check(subject)
        except SkippedError as error:
            return Result(name, claim, "skipped", str(error))
        except Exception as error:
            subject.faults.append(describe(error))
    if subject.faults:
        return Result(name, claim, "failed", "\n".join(subject.faults))
    return Result(name, claim, "passed", "\n".join(subject.omissions))
