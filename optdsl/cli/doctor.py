"""`optdsl doctor`: takes a real step on each back end, and says how to get those that fail."""

import importlib.metadata
import platform
import sys

import torch

import optdsl
from optdsl.cli.console import counted, say, show_table
from optdsl.optim import Lion
from optdsl.runtime.c.cache import cache_folder
from optdsl.runtime.c.toolchain import find_compilers
from optdsl.runtime.c.torch_library import parallel_entry

_COMPILER_ADVICE = "install optdsl's `compiler` extra (`pip install ziglang`), gcc or clang, or name a compiler in CC"


def probe(backend: str, device: str) -> str | None:
    """Why a step cannot run there, if it cannot."""
    param = torch.nn.Parameter(torch.ones(8, device=device))
    param.grad = torch.ones_like(param)
    try:
        Lion([param], lr=0.5, backend=backend).step()
    except RuntimeError as error:
        return str(error.__cause__ or error)
    return None if bool((param == 0.5).all()) else "a trial step gave the wrong weights"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _c() -> tuple[str, ...]:
    if obstacle := probe("c", "cpu"):
        return "c", "cpu", "no", f"{obstacle.partition('; install')[0]}. To get it: {_COMPILER_ADVICE}"
    compiler = next((each.command[0] for each in find_compilers()), "no compiler, so only cached kernels")
    return "c", "cpu", "yes", f"{compiler}, {counted(torch.get_num_threads() if parallel_entry() else 1, 'thread')}"


def _triton() -> list[tuple[str, ...]]:
    version = _version("triton")
    install = "install the Triton of this build of torch, which for CUDA is optdsl's `triton` extra"
    install = install if sys.platform == "linux" else "Triton is released for Linux only"
    if torch.cuda.is_available():
        rows: list[tuple[str, ...]] = []
        for device in (f"cuda:{index}" for index in range(torch.cuda.device_count())):
            if obstacle := probe("triton", device):
                rows.append(("triton", device, "no", obstacle + f". To get it: {install}" * (version is None)))
            else:
                rows.append(("triton", device, "yes", f"Triton {version}, {torch.cuda.get_device_name(device)}"))
        return rows
    if torch.version.cuda or torch.version.hip:
        note = "torch sees no GPU. To get it: check the driver and CUDA_VISIBLE_DEVICES"
    else:
        note = "this torch is built without CUDA or ROCm. To get it: a GPU, and a build of torch for it"
    return [("triton", "cuda", "no", note + f"; {install}" * (sys.platform != "linux"))]


def doctor() -> int:
    python = f"Python {platform.python_version()} on {platform.machine()}"
    say(f"optdsl {optdsl.__version__}, torch {torch.__version__}, {python}\n")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    rows: list[tuple[str, ...]] = []
    for device in ("cpu", *([accelerator.type] if accelerator else ())):
        obstacle = probe("eager", device)
        rows.append(("eager", device, "no" if obstacle else "yes", obstacle or "plain torch operations"))
    show_table(("back end", "device", "works", ""), [*rows, _c(), *_triton()])
    no_cache = "none, so each process compiles again. Set OPTDSL_CACHE_DIR to a folder that only you can write to"
    say(f"\nKernel cache: {cache_folder() or no_cache}")
    plots = _version("matplotlib")
    say(f"Plots: {f'matplotlib {plots}' if plots else '`optdsl compare` needs matplotlib: pip install matplotlib'}")
    return int(rows[0][2] == "no")
