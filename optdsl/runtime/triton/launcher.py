"""Loads the Triton kernels for a bucket, or says why they cannot run. Triton is imported only then."""

import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from optdsl.runtime.kernels.runner import KernelRunner, UnavailableError
from optdsl.runtime.members import Member
from optdsl.runtime.runner import Work
from optdsl.runtime.triton.uploads import is_capturing

if TYPE_CHECKING:
    from optdsl.runtime.triton.kernels import Kernels

FLAT_BLOCK = 4096
_OLDEST = (3, 6)


@dataclass(frozen=True)
class _Loaded:
    kernels: "Kernels"
    backend = "triton"

    def __call__(self, work: Work, members: list[Member]) -> KernelRunner:
        from optdsl.runtime.triton.runner import TritonRunner

        return TritonRunner(self.kernels, work, members)


def load(work: Work) -> _Loaded:
    if obstacle := _obstacle(work.device.type):
        raise UnavailableError(obstacle)
    if is_capturing(work.device):
        raise needs_warm_up(work)
    try:
        return _load(work)
    except Exception as error:
        raise UnavailableError(f"its kernels could not be loaded: {type(error).__name__}: {error}") from error


def needs_warm_up(work: Work) -> RuntimeError:
    return RuntimeError(
        f"{work.rule.name}: take one ordinary step, with gradients for the same parameters, "
        "before capturing a step in a CUDA graph"
    )


def _obstacle(device: str) -> str | None:
    if device not in ("cuda", "cpu"):
        return f"Triton kernels run on CUDA and ROCm devices, not on {device}"
    try:
        import triton
    except Exception as error:
        return f"Triton cannot be imported ({error})"
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST:
        return f"Triton {triton.__version__} is installed, and {_OLDEST[0]}.{_OLDEST[1]} or later is needed"
    if device == "cpu" and not triton.knobs.runtime.interpret:
        return "on CPU tensors Triton runs only in its interpreter, with TRITON_INTERPRET=1"
    if device == "cuda" and triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, and the interpreter cannot follow addresses on a GPU"
    return None


@cache
def _load(work: Work) -> _Loaded:
    from optdsl.runtime.triton import kernels

    return _Loaded(kernels.Kernels(work, kernels.SHAPES))
