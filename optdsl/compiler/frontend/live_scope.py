"""The names around a function that Python has already defined, in a script or a notebook."""

import ast
import inspect
import linecache
import numbers
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from optdsl.compiler.diagnostics import Span, SpecError, diagnose
from optdsl.compiler.frontend import library
from optdsl.compiler.frontend.file_scope import Files, FileScope
from optdsl.compiler.frontend.source import Source, parse_source
from optdsl.compiler.frontend.values import MISSING, Foreign, Function, Namespace, Value, as_float
from optdsl.compiler.problems import Problem
from optdsl.lang import operations, types

_parse = lru_cache(maxsize=32)(parse_source)


class LiveScope:
    def __init__(self, function: FunctionType, source: Source) -> None:
        self.source = source
        self._function = function

    def names(self) -> list[str]:
        return [*self._function.__code__.co_freevars, *self._function.__globals__]

    def lookup(self, name: str) -> Value:
        cells = dict(zip(self._function.__code__.co_freevars, self._function.__closure__ or (), strict=True))
        if name in cells:
            with suppress(ValueError):  # the enclosing function has not assigned it yet
                return live_value(cells[name].cell_contents, self.source)
        if name in self._function.__globals__:
            return live_value(self._function.__globals__[name], self.source)
        # The decorator runs before the rest of the file does, so helpers further down exist only as text.
        return FileScope(self.source, Files()).lookup(name)


def live_function(function: Callable[..., Any], known: Source | None = None) -> Function:
    """`known` is a file as it was when Python ran it, which it may no longer be."""
    function = inspect.unwrap(function)  # so that another decorator is reported where the author wrote it
    name = getattr(function, "__name__", repr(function))
    if not isinstance(function, FunctionType) or name == "<lambda>" or inspect.iscoroutinefunction(function):
        raise SpecError([diagnose(Problem.SIGNATURE, Span(name), reason="a rule or helper is a plain `def`")])
    code = function.__code__
    linecache.checkcache(code.co_filename)
    present = "".join(linecache.getlines(code.co_filename, function.__globals__))
    source = known if known and known.path == code.co_filename else _parse(present, code.co_filename)
    for node in ast.walk(source.tree):
        if not (isinstance(node, ast.FunctionDef) and node.name == code.co_name):
            continue
        if code.co_firstlineno in (node.lineno, *(decorator.lineno for decorator in node.decorator_list)):
            parameters = inspect.signature(function).parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            return Function(node, LiveScope(function, source), defaults)
    if known:  # its module has been reloaded
        return live_function(function)
    raise SpecError([diagnose(Problem.NO_SOURCE, Span(code.co_filename, code.co_firstlineno), name=name)])


def live_value(thing: object, known: Source | None = None) -> Value:
    if thing is None or isinstance(thing, bool | str):
        return thing
    if isinstance(thing, numbers.Real):
        return as_float(thing)
    if isinstance(thing, tuple | list):
        return tuple(map(live_value, thing))
    if isinstance(thing, ModuleType):
        if thing.__name__ in library.FAMILIAR_MODULES:
            return library.familiar_module(thing.__name__)
        return Namespace(
            thing.__name__, lambda name: live_value(getattr(thing, name)) if hasattr(thing, name) else MISSING
        )
    for name in types.__all__:
        if thing is getattr(types, name):
            return library.LANGUAGE[name]
    name = getattr(thing, "__name__", type(thing).__name__)
    if thing is getattr(operations, name, MISSING):
        return (library.LANGUAGE | library.FOR_HELPERS).get(name, MISSING)
    for module in library.FAMILIAR_MODULES:
        if thing is getattr(sys.modules.get(module), name, MISSING):
            return library.familiar_module(module).lookup(name)
    if isinstance(thing, FunctionType):
        if name == "<lambda>" or str(thing.__module__).partition(".")[0] in library.FAMILIAR_MODULES:
            return Foreign("`lambda`" if name == "<lambda>" else f"`{thing.__module__}.{name}`")
        return live_function(thing, known)
    return Foreign(f"a Python object of type {type(thing).__name__}")
