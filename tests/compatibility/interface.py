"""Freezes the names of the runtime interface: those that a release offers to built packages."""

import ast
import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import optdsl
from optdsl.compiler import operations
from optdsl.compiler.levels import Domain
from optdsl.runtime import v1, v2
from optdsl.runtime.c import launcher
from optdsl.runtime.eager import ops

_PRODUCT = Path(optdsl.__file__).parent


def _defined_in(module):
    """Without what it imports."""
    for node in ast.parse(inspect.getsource(module)).body:
        match node:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield name


def _c_names(texts):
    return {name for text in texts for name in re.findall(r"\b(?:od|OD)_\w+", text)}


def names_in_c():
    """Those of the headers, outside comments, and those that the launcher gives them as macros."""
    headers = (re.sub("//.*", "", file.read_text("utf-8")) for file in _PRODUCT.rglob("*.h"))
    return _c_names([*headers, *map(str, launcher.LAYOUT.values())])


def _printed_in_c():
    """Of the names that the C printer spells or puts together, those that the headers have. The rest are its locals."""
    every = [value for value in vars(operations).values() if isinstance(value, operations.Operation)]
    reductions = [operation for operation in every if operation.kind is operations.Kind.REDUCTION]
    printer = [*_PRODUCT.glob("codegen/c/*.py"), *_PRODUCT.glob("codegen/c/templates/*")]
    printed = _c_names([*(operation.c for operation in every), *(file.read_text("utf-8") for file in printer)])
    printed |= {f"OD_{each.name.upper()}" for each in (*Domain, *reductions)}
    return printed & names_in_c()


def write(release):
    parts = {
        "v1": v1.__all__,
        "v2": v2.__all__,
        "triton.v1": import_module("optdsl.runtime.triton.v1").__all__,  # not at the top: Triton is optional
        "eager.ops": _defined_in(ops),
        "Frame": dir(v1.Frame({})),
        "optdsl_v1.h": _printed_in_c(),
    }
    public = {part: sorted(name for name in names if not name.startswith("_")) for part, names in parts.items()}
    (release / "interface.json").write_text(json.dumps(public, indent=1) + "\n", encoding="utf-8")
