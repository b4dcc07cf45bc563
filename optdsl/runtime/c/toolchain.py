"""Finds the C compilers of this machine, and runs one."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from optdsl.runtime.backend.runner import UnavailableError
from optdsl.runtime.c.cache import cache_folder
from optdsl.runtime.c.cpus import Target

INCLUDE = Path(__file__).parent / "include"

# No fused multiply-add and no reassociation, so that every machine gives the same bits.
FLAGS = ("-O3", "-g0", "-shared", "-fPIC", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_SECONDS = 600  # for its first library zig builds a C runtime, which on Windows takes minutes


@dataclass(frozen=True)
class Compiler:
    """A C compiler on this machine."""

    command: tuple[str, ...]
    identity: str  # the cache key's share, found without starting a process

    def compile(self, source: Path, defines: tuple[str, ...], target: Target, output: Path) -> None:
        """The folder of `output` is a temporary one."""
        arguments = [*self.command, *FLAGS, f"-I{INCLUDE}", *defines, str(source), "-o", str(output), "-lm"]
        try:
            for tuning in target.tunings:
                result = subprocess.run(
                    [*arguments, *tuning],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=_SECONDS,
                    env=_zig_folders(output.parent) | dict(os.environ),
                )
                if result.returncode == 0 and output.is_file():
                    return
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UnavailableError(f"the C compiler {self.command[0]} did not run: {error}") from None
        detail = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip()[:200])
        raise UnavailableError(f"the C compiler {self.command[0]} failed: {detail or 'it gave no reason'}")


def _zig_folders(temporary: Path) -> dict[str, str]:
    """The variables that set zig's caches.

    By default it needs a writable home folder, and copies every kernel there.
    """
    folder = cache_folder()
    lasting = folder if folder and os.access(folder, os.W_OK) else temporary
    return {"ZIG_GLOBAL_CACHE_DIR": str(lasting / "zig"), "ZIG_LOCAL_CACHE_DIR": str(temporary / "zig")}


@cache  # `find_spec` takes the import lock, which a Ctrl-C in a later step could leave held
def _zig() -> list[list[str]]:
    """The compiler of the `compiler` extra, which is not on PATH."""
    spec = importlib.util.find_spec("ziglang")
    return (
        [[str(Path(spec.origin).with_name("zig" + ".exe" * (os.name == "nt"))), "cc"]] if spec and spec.origin else []
    )


def _candidates() -> list[list[str]]:
    if chosen := os.environ.get("CC", "").strip():
        try:
            # On Windows a backslash belongs to a path.
            return [shlex.split(chosen.replace("\\", "\\\\") if os.name == "nt" else chosen)]
        except ValueError:
            return []
    system = [["cc"], ["gcc"], ["clang"]]
    # On a Mac `cc` may only offer to install Xcode, and on Windows clang needs Visual Studio.
    return system + _zig() if sys.platform == "linux" else _zig() + system


def find_compilers() -> tuple[Compiler, ...]:
    """The compilers of this machine, in the order in which to try them."""
    found: dict[str, Compiler] = {}
    for program, *arguments in _candidates():
        if path := shutil.which(program):
            status = Path(path).stat()
            identity = repr((os.path.realpath(path), status.st_size, status.st_mtime_ns, arguments))
            found.setdefault(identity, Compiler((path, *arguments), identity))
    return tuple(found.values())


def no_compiler() -> UnavailableError:
    chosen = os.environ.get("CC", "").strip()
    where = f"at CC={chosen!r}" if chosen else "on PATH"
    return UnavailableError(
        f"there is no C compiler {where}, and the cache lacks this kernel for this CPU; "
        f"install {'that compiler, or unset CC' if chosen else 'gcc or clang, or optdsl with its `compiler` extra'}"
    )
