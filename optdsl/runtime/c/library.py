"""Turns C source into a loaded library, once in a process and through the cache."""

import ctypes
import hashlib
from array import array
from functools import cache
from pathlib import Path
from typing import Any

from optdsl.runtime.c import toolchain
from optdsl.runtime.c.cache import load_library


def address(values: "array[Any]") -> int:
    return values.buffer_info()[0]


@cache
def _headers() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in sorted(toolchain.INCLUDE.glob("*.h")))


@cache
def compiled(source: str, defines: tuple[str, ...], compiler: toolchain.Compiler) -> ctypes.CDLL:
    def compile_to(output: Path) -> None:
        file = output.with_suffix(".c")
        file.write_text(source, encoding="utf-8")
        compiler.compile(file, list(defines), output)

    key = hashlib.sha256(repr((source, _headers(), defines, compiler.identity)).encode()).hexdigest()
    return load_library(f"{key[:32]}.so", compile_to)
