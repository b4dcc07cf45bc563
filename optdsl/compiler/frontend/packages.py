"""Finds built packages and the rules in them, without importing either."""

import ast
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from optdsl.interface import CARRIED_SPEC, CARRIED_TITLE, MARK

CATALOGUE = "optdsl_generated"
MODIFIERS = Path(__file__).parents[2] / "modifiers" / "__init__.py"


def _index(package: Path) -> str:
    with suppress(OSError, ValueError):
        text = (package / "__init__.py").read_text(encoding="utf-8-sig")
        return text if text.startswith(f"# {MARK}") else ""
    return ""


def is_built(package: Path) -> bool:
    return bool(_index(package))


def find_installed(parts: Sequence[str]) -> Path | None:
    """Only the first name is looked up, since `find_spec` would run a parent package."""
    with suppress(ImportError, ValueError):
        found = find_spec(parts[0]) if parts and parts[0] not in sys.stdlib_module_names else None
        folders = (Path(place, *parts[1:]) for place in (found and found.submodule_search_locations) or ())
        return next(filter(is_built, folders), None)
    return None


def rule_folder(package: Path, name: str) -> Path | None:
    with suppress(SyntaxError, ValueError):
        for node in ast.parse(_index(package)).body:
            match node:
                case ast.Assign(targets=[ast.Name(id="_FOLDERS")]) if name in (folders := ast.literal_eval(node.value)):
                    return package / str(folders[name])
    return None


def carried_title(folder: Path) -> str:
    """The title of the rule in this folder, if it is a composed one."""
    lines = (folder / CARRIED_SPEC).read_text(encoding="utf-8-sig").splitlines()[1:2]
    return next((line.removeprefix(CARRIED_TITLE) for line in lines if line.startswith(CARRIED_TITLE)), "")


def defined_last(carried: ast.Module) -> str:
    """The name of a carried spec's rule. Only its methods follow it."""
    for node in reversed(carried.body):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                return name
            case ast.FunctionDef(decorator_list=[ast.Name() | ast.Call()]):
                return node.name
    return ""
