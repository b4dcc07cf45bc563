"""Finds the system's C compiler and torch's thread pool, and says what identifies both for the cache."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

import torch

from optdsl.runtime.backend.runner import UnavailableError

INCLUDE = Path(__file__).parent / "include"

# No fused multiply-add and no reassociation, so that every machine gives the same bits.
_FLAGS = ("-O3", "-shared", "-fPIC", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_MACHINE = platform.machine().lower()
_NATIVE = ["-mcpu=native" if _MACHINE in ("arm64", "aarch64", "ppc64le") else "-march=native"]
if _MACHINE in ("x86_64", "amd64"):  # left to themselves, compilers use half of an AVX-512 register
    _NATIVE.append("-mprefer-vector-width=512")
_SECONDS = 300
_CPU_INFO = "/proc/cpuinfo"
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ", "isa", "cpu\t")


@dataclass(frozen=True)
class Compiler:
    """A C compiler on this machine."""

    command: tuple[str, ...]
    identity: str  # the cache key's share, found without starting a process

    def compile(self, source: Path, defines: list[str], output: Path) -> None:
        arguments = [*self.command, *_FLAGS, f"-I{INCLUDE}", *defines, str(source), "-o", str(output), "-lm"]
        try:
            for tuning in (_NATIVE, []):
                result = subprocess.run(
                    [*arguments, *tuning],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=_SECONDS,
                )
                if result.returncode == 0 and output.is_file():
                    return
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UnavailableError(f"the C compiler {self.command[0]} did not run: {error}") from None
        detail = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip()[:200])
        raise UnavailableError(f"the C compiler {self.command[0]} failed: {detail or 'it gave no reason'}")


def find_compiler() -> Compiler:
    chosen = os.environ.get("CC", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise UnavailableError(f"CC={chosen!r} is not a command: {error}") from None
    for words in candidates:
        if path := shutil.which(words[0]):
            status = Path(path).stat()
            parts = (os.path.realpath(path), status.st_size, status.st_mtime_ns, words[1:], _FLAGS, _NATIVE)
            return Compiler((path, *words[1:]), repr(parts) + cpu_identity())
    raise UnavailableError(
        f"there is no C compiler {f'at CC={chosen!r}' if chosen else 'on PATH'}; install gcc or clang"
    )


@cache
def cpu_identity() -> str:
    """A home folder may be shared by machines whose instruction sets differ."""
    with suppress(OSError), open(_CPU_INFO, errors="replace") as file:
        if lines := [line for line in takewhile(str.strip, file) if line.startswith(_CPU_FIELDS)]:
            return "".join(lines)
    return f"{platform.machine()} {platform.node()}"


@cache
def parallel_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch loaded, or 0. A second runtime would fight it."""
    return torch_function("GOMP_parallel")


def torch_function(name: str) -> int:
    """The address of a function in torch's CPU library or in one that it loaded, or 0."""
    for library in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(str(library))[name], ctypes.c_void_p).value or 0
    return 0
