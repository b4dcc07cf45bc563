"""Compiles a running function, a modifier or a carried spec, by way of the same files that `optdsl build` writes."""

import atexit
import copyreg
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from abc import ABCMeta
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from optdsl.build.followed import read_followed
from optdsl.codegen.package.printer import print_rule
from optdsl.compiler.diagnostics import Span, SpecError, diagnose
from optdsl.compiler.driver import Compiled, compile_rule
from optdsl.compiler.frontend.carried import carried_spec
from optdsl.compiler.frontend.definitions import Decoration, Definition, apply_modifier, definition_of
from optdsl.compiler.frontend.file_scope import Files
from optdsl.compiler.frontend.live_scope import live_function
from optdsl.compiler.frontend.packages import carried_title
from optdsl.compiler.frontend.parse import parse_definition, parse_function
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Rule
from optdsl.interface import CARRIED_SPEC

__all__ = [
    "Decoration",
    "compile_carried",
    "compile_function",
    "compose",
    "define_modifier",
    "load_class",
    "with_method",
]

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
    return _class_of(lambda: parse_function(function, decoration, list(methods.values())))


def _class_of(parse: Callable[[], Rule]) -> Any:
    try:
        compiled = _compile(parse())
    except SpecError as error:
        raise error.with_traceback(None) from None  # the compiler's frames would only bury the message
    return load_class(compiled)


def _compile(rule: Rule) -> Compiled:
    compiled = compile_rule(rule)
    followed = read_followed(Path(rule.place.path), [compiled.rule], are_all=False)
    return replace(compiled, followed=followed[rule.name])


def compile_carried(folder: Path, name: str) -> Path:
    """Compiles the spec in a rule's folder of a built package. Returns a temporary folder that can take its place."""
    rule = parse_definition(_carried_in(folder), name)
    return _write(_compile(replace(rule, title=carried_title(folder) or name)))


class _Composed(ABCMeta):
    """The type of a class that a modifier made. No module need hold it: a pickle has the modifier and the bases."""


def _reduce_composed(cls: Any) -> Any:
    return vars(cls).get("_recipe", cls.__qualname__)  # a user's subclass has a name of its own


copyreg.pickle(_Composed, _reduce_composed)
_composed: dict[tuple[Any, ...], type] = {}


def define_modifier(function: Function) -> Definition:
    return Definition(live_function(function), is_modifier=True)


def with_method(modifier: Definition, function: Function) -> Definition:
    others = (method for method in modifier.methods if method.node.name != function.__name__)
    return replace(modifier, methods=(*others, live_function(function)))


def compose(modifier: Any, own: Definition, bases: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """The same modifier on the same rules gives the same class."""
    given = {name: _carried(modifier, base) for name, base in named.items()}
    applied = apply_modifier(own, [_carried(modifier, base) for base in bases], given, own.function.span())
    bases = (*bases, *(named[name] for name in own.base_arguments[len(bases) :]))
    key = (modifier, bases, carried_spec(applied))  # a later cell may change a helper, or add a method
    if key not in _composed:
        optimizer = _composed[key] = _class_of(lambda: parse_definition(applied))
        optimizer.__module__, optimizer.__name__ = modifier.__module__, applied.title
        optimizer.__class__, optimizer.__qualname__, optimizer._recipe = _Composed, applied.title, (modifier, bases)
        if module := sys.modules.get(modifier.__module__):  # cloudpickle copies a class that it does not find there
            setattr(module, applied.title, optimizer)
    return _composed[key]


def _carried(modifier: Any, base: Any) -> Definition:
    if not (isinstance(base, type) and "_rule" in vars(base)):
        given = f"the class {base.__module__}.{base.__qualname__}" if isinstance(base, type) else repr(type(base))
        raise TypeError(
            f"{modifier.__name__} takes the classes of rules that optdsl compiled, not {given}. "
            f"Arguments come after: {modifier.__name__}(Rule)(params, lr=...)"
        )
    return _carried_in(Path(sys.modules[vars(base)["_rule"].package].__path__[0]))


def _carried_in(folder: Path) -> Definition:
    if found := definition_of(Files().carried(folder)):
        return found
    raise SpecError([diagnose(Problem.NO_RULE, Span(str(folder / CARRIED_SPEC)))])


def load_class(compiled: Compiled) -> Any:
    folder = _write(compiled)
    spec = importlib.util.spec_from_file_location(
        folder.name, folder / "__init__.py", submodule_search_locations=[str(folder)]
    )
    assert spec and spec.loader
    module = sys.modules[folder.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, compiled.rule.name)


def _write(compiled: Compiled) -> Path:
    """Triton reads a kernel's source from its file, so the package has to be on disk."""
    files = print_rule(compiled)
    folder = _workshop(os.getpid()) / ("_optdsl_rule_" + hashlib.sha256(repr(files).encode()).hexdigest()[:16])
    if not folder.exists():
        folder.mkdir()
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
    return folder


@cache
def _workshop(process: int) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="optdsl-rules-"))

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # a forked child inherits its parent's exit handlers
            shutil.rmtree(folder, ignore_errors=True)

    return folder
