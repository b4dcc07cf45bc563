"""The runtime's folders import in one order, the layers above it use one module, and every class says what it is."""

import ast
import graphlib
from pathlib import Path

import pytest

from optdsl.runtime import layers

ROOT = Path(__file__).parents[2]
# A part imports from itself and from earlier lines only.
ORDER = [
    ["torch_private"],
    ["rule"],
    ["options", "commit"],
    ["params"],
    ["backend"],
    ["eager", "c", "triton"],
    ["distributed"],
    ["checkpoint"],
    ["functional"],
    ["seeds", "step"],
    ["base"],
    ["optimizer"],
    ["exports", "layers", "__init__"],
]
RANK = {part: rank for rank, parts in enumerate(ORDER) for part in parts}


def modules(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    return {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): ast.parse(p.read_text(encoding="utf-8")) for p in paths
    }


RUNTIME, LAYERS = modules("optdsl/runtime"), modules("optdsl/optim")


def runtime_imports(tree):
    """The modules of the runtime that `tree` imports, inside functions too."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            assert not getattr(node, "level", 0), "a relative import"
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if name.startswith("optdsl.runtime"):
                parent = name.rpartition(".")[0]
                yield next(m for m in (name, f"{name}.__init__", parent, f"{parent}.__init__") if m in RUNTIME)


@pytest.mark.parametrize("module", RUNTIME)
def test_a_part_imports_only_from_those_before_it(module):
    part = module.split(".")[2]
    assert part in RANK
    for other in (name.split(".")[2] for name in runtime_imports(RUNTIME[module])):
        assert other == part or RANK[other] < RANK[part], f"{module} imports from {other}"


def test_no_modules_import_each_other():
    graph = {module: set(runtime_imports(tree)) for module, tree in RUNTIME.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_the_layers_use_only_their_interface():
    private = {
        node.attr
        for name in ("optdsl.runtime.optimizer", "optdsl.runtime.layers")
        for node in ast.walk(RUNTIME[name])
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__")
    }
    assert {"_rule", "_steppers"} <= private
    for module, tree in LAYERS.items():
        imported = set(runtime_imports(tree)) - (
            {"optdsl.runtime.base"} if module == "optdsl.optim.__init__" else set()
        )
        assert imported <= {"optdsl.runtime.layers"}, module
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
            owner = getattr(node.value, "id", None)
            assert owner == "self" or node.attr not in private, f"{module}:{node.lineno}"
            assert owner != "layers" or node.attr in layers.__all__, f"{module}:{node.lineno}"


def test_every_module_and_class_has_a_docstring():
    trees = (RUNTIME | LAYERS).items()
    described = [
        (m, node) for m, tree in trees for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef)
    ]
    assert not [f"{m} {getattr(node, 'name', '')}" for m, node in described if not ast.get_docstring(node)]
