"""The CPUs that a kernel is compiled for: this very one, or all that have a set of instructions."""

import platform
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from optdsl.runtime.params.widths import cpu_features

_MACHINE = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine().lower())
_CPU_INFO = "/proc/cpuinfo"
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ", "isa", "cpu\t")

_WIDE = "-mprefer-vector-width=512"  # left to themselves, compilers use half of an AVX-512 register
# Extensions as torch names them, the most first. Without the underscore they are the compilers' names.
_X86_LEVELS = (("avx2", "f16c", "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"), ("avx2", "f16c"), ())
# gcc's and clang's spelling, then zig's. Left to itself zig compiles for this very CPU.
_BASELINES = {"x86_64": ("-march=x86-64", "-mcpu=baseline"), "aarch64": ("-march=armv8-a", "-mcpu=baseline")}


class Target(NamedTuple):
    """The CPUs that one build of a kernel runs on."""

    identity: str  # the cache key's share
    tunings: tuple[tuple[str, ...], ...]  # flags, of which the first that a compiler takes is used
    runs_here: bool = True


@cache
def native() -> Target:
    flag = "-mcpu=native" if _MACHINE in ("aarch64", "ppc64le") else "-march=native"
    return Target(f"{_MACHINE} {_description()}", ((flag, _WIDE) if _MACHINE == "x86_64" else (flag,), ()))


def _description() -> str:
    """Describe this CPU for the cache key, since machines with different instructions may share a home folder."""
    with suppress(OSError), open(_CPU_INFO, errors="replace") as file:
        if lines := [line for line in takewhile(str.strip, file) if line.startswith(_CPU_FIELDS)]:
            return "".join(lines)
    # Its model and its extensions, without the counts of cores, which a virtual machine may change.
    return repr(sorted((name, value) for name, value in cpu_features().items() if isinstance(value, bool | str)))


def portable() -> list[Target]:
    """Targets of which any CPU of this architecture runs at least one, the fastest first."""
    targets = []
    for level in _X86_LEVELS if _MACHINE == "x86_64" else ((),):
        flags = (*(f"-m{name.replace('_', '')}" for name in level), *[_WIDE] * ("avx512_f" in level))
        tunings = tuple((baseline, *flags) for baseline in _BASELINES.get(_MACHINE, ())) or ((),)
        targets.append(Target(f"{_MACHINE} {level}", tunings, all(map(cpu_features().get, level))))
    return targets
