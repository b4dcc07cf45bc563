"""Loads the Triton kernels for a bucket, or says why they cannot run. Triton is imported only then."""

import re
from functools import cache, partial

from optdsl.runtime.backend import capture
from optdsl.runtime.backend.runner import Backend, UnavailableError, Work

_OLDEST = (3, 6)


def load(work: Work) -> Backend:
    if obstacle := _obstacle(work.device.type):
        raise UnavailableError(obstacle)
    if capture.is_capturing(work.device):
        raise capture.needs_warm_up(work.rule.name)
    try:
        return _load(work)
    except Exception as error:
        raise UnavailableError(f"its kernels could not be loaded: {type(error).__name__}: {error}") from error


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
def _load(work: Work) -> Backend:
    from optdsl.runtime.triton import kernels, runner, tiles

    loaded = kernels.Kernels(work, kernels.SHAPES)
    return Backend("triton", partial(runner.TritonRunner, loaded), tiles.FLAT_BLOCK, loaded.parts_for)
