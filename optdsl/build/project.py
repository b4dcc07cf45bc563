"""Finds the specs and the output folder, and compiles the specs."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from optdsl.build.followed import read_followed
from optdsl.compiler.diagnostics import Diagnostic, Span, SpecError, diagnose
from optdsl.compiler.driver import Compiled, compile_rule
from optdsl.compiler.frontend.file_scope import Files
from optdsl.compiler.frontend.parse import parse_file
from optdsl.compiler.problems import Problem


class UsageError(Exception):
    """The command or its settings are wrong, whatever the specs say."""


@dataclass(frozen=True)
class Project:
    specs: tuple[Path, ...] = (Path("specs"),)
    output: Path = Path("generated")


def read_project(file: Path = Path("pyproject.toml")) -> Project:
    if not file.is_file():
        return Project()
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("optdsl", {})
        specs, output = settings.get("specs", "specs"), settings.get("output", "generated")
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    except AttributeError:
        raise UsageError(f"[tool.optdsl] in {file} must be a table") from None
    specs = specs if isinstance(specs, list) else [specs]
    if set(settings) - {"specs", "output"} or not all(isinstance(path, str) for path in (*specs, output)):
        raise UsageError(f"[tool.optdsl] in {file} takes `specs`, a list of paths, and `output`, a path")
    return Project(tuple(map(Path, specs)), Path(output))


def compile_specs(paths: Sequence[Path]) -> list[Compiled]:
    """The rules of these files and folders. Raises `SpecError` with the faults of all of them."""
    files, faults = Files(), list[Diagnostic]()
    compiled: dict[str, Compiled] = {}
    rule_counts: dict[Path, int] = {}
    for path in paths:
        specs, faults_before = spec_files(path), len(faults)
        for spec in (spec for spec in specs if spec.resolve() not in rule_counts):
            try:
                rule_counts[spec.resolve()] = 1
                rules = parse_file(spec, files)
                rule_counts[spec.resolve()] = len(rules)
                for rule in rules:
                    if rule.name in compiled:
                        other = compiled[rule.name].rule.place
                        what, place = f"the rule '{rule.name}'", f"{other.path}:{other.line}"
                        faults.append(diagnose(Problem.DUPLICATE, rule.place, what=what, place=place))
                    compiled[rule.name] = compile_rule(rule)
                for name, followed in read_followed(spec, rules).items():
                    compiled[name] = replace(compiled[name], followed=followed)
            except SpecError as error:
                faults += error.diagnostics
        # A folder may hold files of helpers, but a path that gives nothing is a mistake.
        if len(faults) == faults_before and not any(rule_counts[spec.resolve()] for spec in specs):
            faults.append(diagnose(Problem.NO_RULE, Span(str(path))))
    if faults:
        raise SpecError(faults)
    return list(compiled.values())


def spec_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = sorted(file for file in path.rglob("*.py") if not file.is_dir())
    return [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
