"""Reads a RULE argument: `AdamW`, `mine.py`, `mine.py:Name` or `Cautious(Lion)`, and settings: `AdamW(lr=0.01)`."""

import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click

from optdsl import modifiers
from optdsl.build.project import compile_specs
from optdsl.cli.composed import compile_composition, own_kind, parse_composition
from optdsl.compiler import host
from optdsl.compiler.driver import Compiled
from optdsl.compiler.frontend.packages import find_installed, is_built
from optdsl.interface import METHOD_PERIOD, SEED, kind_of
from optdsl.naming.parser import RuleText, RuleTextError, parse, spell_out, unknown
from optdsl.report.specs import catalogue

_OPTIONS = ("state_dtype", "rounding", "max_grad_norm")  # those that other libraries' names of rules imply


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
    """A request for modifiers on a rule, or for the rule that a built package carries."""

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
        for method in self.compiled.rule.methods[1:] if step % METHOD_PERIOD == 0 else ():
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


def read_request(text: str) -> Request | Composition:
    # A folder of built optimizers may well be called `Lion`.
    if os.path.exists(text) and text not in catalogue():
        return Request(Path(text), None, {})
    try:
        return _request(parse(text))
    except RuleTextError as error:
        raise click.UsageError(str(error)) from None


def _request(parsed: RuleText) -> Request | Composition:
    written, spec = parsed.expression, _find_source(parsed.source) if parsed.source else None
    if written is None:
        if spec is None or not (spec.exists() or spec.suffix or spec.parent.name):
            raise unknown(parsed.source or "", list(catalogue()))
        return Request(spec, None, parsed.settings)
    if not written.bases and spec and not is_built(spec):
        return Request(spec, written.name, parsed.settings)
    if not written.bases and spec and not own_kind(spec, written.name):
        raise click.UsageError(f"{parsed.source} has no rule '{written.name}'")
    if not written.bases and not spec and os.path.exists(written.name) and written.name not in catalogue():
        return Request(Path(written.name), None, parsed.settings)
    expression, settings = spell_out(parsed, list(catalogue()), modifiers.__all__, partial(own_kind, spec))
    if expression.bases or spec:
        return Composition(str(expression), spec, settings)
    return Request(catalogue()[expression.name], expression.name, settings)


def _find_source(source: str) -> Path:
    """A path, or else the file of a module or the folder of a built package, which are found without an import."""
    parts = source.split(".")
    if os.path.exists(source) or parts[-1] == "py" or not all(map(str.isidentifier, parts)):
        return Path(source)
    for module in (Path(folder, *parts) for folder in ("", *sys.path)):
        for path in (module.with_suffix(".py"), module / "__init__.py"):
            if path.is_file():
                return module if is_built(module) else path
    return find_installed(parts) or Path(source)


def with_settings(compiled: Compiled, settings: dict[str, Any]) -> Chosen:
    kinds = {own.name: own.kinds for own in compiled.rule.hyperparameters}
    for name, value in settings.items():
        if name in _OPTIONS and name not in kinds:
            continue  # the constructor checks it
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
