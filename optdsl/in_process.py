"""Compiles a running function into an optimizer class, by way of the same package that `optdsl build` writes."""

import atexit
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from optdsl.build.followed import read_followed
from optdsl.codegen.package.printer import print_rule
from optdsl.compiler.diagnostics import SpecError
from optdsl.compiler.driver import Compiled, compile_rule
from optdsl.compiler.frontend.parse import Decoration, parse_function

__all__ = ["Decoration", "compile_function", "load_class"]

Function = Callable[..., Any]


def compile_function(function: Function, decoration: Decoration) -> type:
    methods: dict[str, Function] = {}
    optimizer = _build(function, decoration, methods)
    start_afresh, run_method = optimizer._start_afresh, optimizer._run_method

    def start_with_own_rule(self: Any) -> None:
        self._rule = type(self)._rule  # a later cell may give the class another
        start_afresh(self)

    def run_own_method(self: Any, name: str) -> None:
        if name not in self._rule.by_name:
            raise RuntimeError(f"{self._rule.name}.{name} was defined after this optimizer was made: make a new one")
        run_method(self, name)

    def method(further: Function) -> Function:
        """Add a method on the same state. Optimizers that exist already do not get it."""
        rebuilt = vars(_build(function, decoration, methods | {further.__name__: further}))
        methods[further.__name__] = further
        for name in ("_rule", *methods):
            setattr(optimizer, name, rebuilt[name])
        return further

    # Pickle finds a class by these, as it would have found the function.
    optimizer.__module__, optimizer.__qualname__ = function.__module__, function.__qualname__
    optimizer.method = staticmethod(method)
    optimizer._start_afresh, optimizer._run_method = start_with_own_rule, run_own_method
    return optimizer  # type: ignore[no-any-return]


def _build(function: Function, decoration: Decoration, methods: dict[str, Function]) -> Any:
    try:
        compiled = compile_rule(parse_function(function, decoration, list(methods.values())))
        followed = read_followed(Path(compiled.rule.step.span.path), [compiled.rule], are_all=False)
    except SpecError as error:
        raise error.with_traceback(None) from None  # the compiler's frames would only bury the message
    return load_class(replace(compiled, followed=followed[compiled.rule.name]))


def load_class(compiled: Compiled) -> Any:
    files = print_rule(compiled)
    # Triton reads a kernel's source from its file, so the package has to be on disk.
    name = "_optdsl_rule_" + hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    folder = _workshop(os.getpid()) / name
    if not folder.exists():
        folder.mkdir()
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(
        name, folder / "__init__.py", submodule_search_locations=[str(folder)]
    )
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, compiled.rule.name)


@cache
def _workshop(process: int) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="optdsl-rules-"))

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # a forked child inherits its parent's exit handlers
            shutil.rmtree(folder, ignore_errors=True)

    return folder
