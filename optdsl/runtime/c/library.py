"""Turns C source into a loaded library, once in a process and through the cache."""

import ctypes
import hashlib
import os
import sys
from array import array
from functools import cache, partial
from pathlib import Path
from typing import Any

from optdsl.runtime.backend.runner import UnavailableError
from optdsl.runtime.c import cpus, toolchain
from optdsl.runtime.c.cache import build_library, find_library
from optdsl.runtime.c.cpus import Target
from optdsl.runtime.c.toolchain import Compiler


def address(values: "array[Any]") -> int:
    return values.buffer_info()[0]


@cache
def _headers() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in sorted(toolchain.INCLUDE.glob("*.h")))


def _key(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24] + "-"


def compiled(source: str, defines: tuple[str, ...]) -> ctypes.CDLL:
    is_portable = os.environ.get("OPTDSL_PORTABLE", "0") not in ("", "0")
    return _compiled(source, defines, toolchain.FLAGS, toolchain.find_compilers(), is_portable)


@cache
def _compiled(
    source: str, defines: tuple[str, ...], flags: tuple[str, ...], compilers: tuple[Compiler, ...], is_portable: bool
) -> ctypes.CDLL:
    """A library's name starts with the key of its code and its target, and goes on with that of its compiler."""
    code = _key(source, _headers(), defines, flags, sys.platform)
    native, portable = cpus.native(), cpus.portable()
    own = [] if is_portable else [_key(code, native.identity) + _key(compiler.identity) for compiler in compilers]
    if library := find_library(own + [_key(code, target.identity) for target in portable if target.runs_here]):
        return library

    def compile_to(compiler: Compiler, target: Target, output: Path) -> None:
        file = output.with_suffix(".c")
        file.write_text(source, encoding="utf-8")
        compiler.compile(file, defines, target, output)

    failures = []
    for compiler in compilers:
        try:
            built = [
                build_library(
                    _key(code, target.identity) + _key(compiler.identity),
                    partial(compile_to, compiler, target),
                    target.runs_here,
                )
                for target in (portable if is_portable else [native])
            ]
            return next(filter(None, built))
        except UnavailableError as error:
            failures.append(error)
    # The compiler that filled the cache may be gone, as from the last stage of an image.
    if library := find_library([_key(code, native.identity)]):
        return library
    raise failures[0] if failures else toolchain.no_compiler()
