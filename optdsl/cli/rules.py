"""Reads a RULE argument: `AdamW`, `mine.py`, `mine.py:Name` or `Cautious(Lion)`, and settings: `AdamW(lr=0.01)`."""

import ast
import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from optdsl import modifiers
from optdsl.build.project import compile_specs
from optdsl.cli.composed import compile_composition, is_composition, parse_composition
from optdsl.compiler import host
from optdsl.compiler.driver import Compiled
from optdsl.interface import SEED, kind_of
from optdsl.report.specs import catalogue

_METHOD_PERIOD = 10  # steps between calls of a method that takes a gradient


@dataclass(frozen=True)
class Request:
    path: Path
    name: str | None
    settings: dict[str, Any]

    def select(self, names: list[str]) -> list[str]:
        if self.name is not None and self.name not in names:
            raise click.UsageError(f"{self.path} has no rule '{self.name}', only {', '.join(names)}")
        return [name for name in names if self.name in (None, name)]


@dataclass(frozen=True)
class Composition:
    """A request for modifiers on a rule."""

    expression: str
    spec: Path | None  # whose names come before the catalogue's
    settings: dict[str, Any]


@dataclass(frozen=True)
class Chosen:
    compiled: Compiled
    settings: dict[str, Any]

    @property
    def title(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return self.compiled.rule.title + f"({settings})" * bool(settings)

    @property
    def values(self) -> dict[str, Any]:
        return host.defaults(self.compiled.rule) | self.settings

    def arguments(self, backend: str = "auto") -> dict[str, Any]:
        """For the constructor, such that two optimizers draw the same numbers."""
        seed = {SEED: self.values.get(SEED) or 0} if self.compiled.rule.draws else {}
        is_demanded = (
            backend != "auto" and "backend" not in self.values
        )  # a hyperparameter of that name hides the option
        return self.settings | seed | ({"backend": backend} if is_demanded else {})

    def call_gradient_methods(self, optimizer: Any, step: int) -> None:
        """Before the step of this index. Such a method feeds the steps, as an estimate of the curvature does."""
        for method in self.compiled.rule.methods[1:] if step % _METHOD_PERIOD == 0 else ():
            if method.takes_gradient and method.name not in ("train", "eval"):
                getattr(optimizer, method.name)()

    def optimizer_class(self) -> Any:
        """Imports torch. The spec itself is never run."""
        from optdsl.in_process import load_class

        rule = self.compiled.rule
        if missing := [own.name for own in rule.hyperparameters if own.name not in self.values]:
            where = "" if rule.base else f"{rule.place.path}:"
            example = f"{where}{rule.title}({', '.join(f'{name}=...' for name in missing)})"
            raise click.UsageError(f'{rule.title} has no default for {", ".join(missing)}: write "{example}"')
        return load_class(self.compiled)

    def refusal(self, shape: host.Shape) -> str | None:
        """The first of the rule's checks that these settings or this shape fail."""
        for method in self.compiled.rule.methods:
            known = host.evaluate(self.compiled.rule, method, self.values, shape)
            for check in method.checks:
                if not known.get(check.condition, True):
                    return check.text
        return None

    def require_fit(self, shape: host.Shape) -> None:
        if refusal := self.refusal(shape):
            raise click.UsageError(f"{self.title}, on a parameter of shape {shape}: {refusal}")


def _read_composition(text: str) -> Composition | None:
    """Settings follow the whole expression, as the constructor's arguments do in Python."""
    if os.path.exists(text) or not (
        parts := re.fullmatch(r"(?:(.+?):)?(\w+\([\w\s,=()]*?\))(\(.*\))?", text, re.DOTALL)
    ):
        return None
    path, expression, settings = parts.groups()
    if not is_composition(expression):
        return None
    return Composition(expression, Path(path) if path else None, _read_settings(settings) if settings else {})


def read_request(text: str) -> Request | Composition:
    if composition := _read_composition(text):
        return composition
    if (name := text.partition("(")[0]) in modifiers.__all__ and not os.path.exists(text):
        raise click.UsageError(f"{name} is a modifier. It takes rules, and settings follow: {name}(AdamW)(lr=0.01)")
    settings: dict[str, Any] = {}
    if not os.path.exists(text) and (call := re.fullmatch(r"(.+?)(\(\s*\w+\s*=[^/]*|\([^/()]*\))", text, re.DOTALL)):
        text, settings = call[1], _read_settings(call[2])
    # A folder of built optimizers may well be called `lion`.
    names = {name.lower(): name for name in catalogue()}
    if text in catalogue() or (text.lower() in names and not os.path.exists(text)):
        return Request(catalogue()[names[text.lower()]], names[text.lower()], settings)
    path, _, name = text.rpartition(":")
    if path and name.isidentifier() and not os.path.exists(text):
        return Request(Path(path), name, settings)
    if text.isidentifier() and not os.path.exists(text):
        close = difflib.get_close_matches(text.lower(), names, 1)
        advice = f"Did you mean {names[close[0]]}?" if close else "`optdsl list` names the catalogue's rules."
        raise click.UsageError(f"'{text}' is neither a rule of the catalogue nor a spec file. {advice}")
    return Request(Path(text), None, settings)


def _read_settings(text: str) -> dict[str, Any]:
    try:
        call = ast.parse(f"_{text}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            return {str(keyword.arg): _setting(ast.literal_eval(keyword.value)) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, OverflowError):
        pass
    raise click.UsageError(f"cannot read the settings {text}: write them as in (lr=0.01, betas=(0.9, 0.99))")


def _setting(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if value is not None and not isinstance(value, str):
        float(value)
    return value


def with_settings(compiled: Compiled, settings: dict[str, Any]) -> Chosen:
    kinds = {own.name: own.kinds for own in compiled.rule.hyperparameters}
    for name, value in settings.items():
        if name not in kinds:
            raise click.UsageError(f"{compiled.rule.title} has no hyperparameter '{name}', only {', '.join(kinds)}")
        if kind_of(value) not in kinds[name]:
            expected = " or ".join("None" if kind == "none" else f"a {kind}" for kind in kinds[name])
            raise click.UsageError(f"{compiled.rule.title}: {name} must be {expected}, but {name}={value!r}")
    return Chosen(compiled, settings)


def find_rules(*texts: str) -> list[Chosen]:
    chosen = []
    for request in map(read_request, texts):
        if isinstance(request, Composition):
            compiled = compile_composition(parse_composition(request.expression, request.spec))
            chosen.append(with_settings(compiled, request.settings))
            continue
        found = {compiled.rule.name: compiled for compiled in compile_specs([request.path])}
        chosen += [with_settings(found[name], request.settings) for name in request.select(list(found))]
    return chosen
