"""From the text of a spec to its optimizers, by either route, or to its diagnostics."""

import importlib.util
import itertools
import sys
import textwrap

import torch

from optdsl.build.output import apply_changes, find_changes
from optdsl.build.project import compile_specs
from optdsl.codegen.package.printer import print_package
from optdsl.compiler.diagnostics import SpecError

IMPORTS = "import math; import torch; from optdsl.lang import *\n"
_serial = itertools.count()


def write(folder, text, name="spec.py"):
    """The imports take the first line, so a text in triple quotes starts at line 3."""
    path = folder / name
    path.write_text(IMPORTS + textwrap.dedent(text), encoding="utf-8")
    return path


def import_file(path):
    spec = importlib.util.spec_from_file_location(f"spec_under_test_{next(_serial)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(paths, output):
    apply_changes(find_changes(print_package(compile_specs(paths)), output))
    return output


def built(path):
    return import_file(build([path], path.with_name(f"built_{next(_serial)}")) / "__init__.py")


ROUTES = {"built": built, "imported": import_file}


def faults(path):
    try:
        print_package(compile_specs([path]))
    except SpecError as error:
        return list(error.diagnostics)
    return []


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64).clone()


def stepped(cls, start, *gradients, backend="eager", **settings):
    """A float64 parameter after one step for each gradient, and the optimizer."""
    p = tensor(start)
    optimizer = cls([p], backend=backend, **settings)
    for gradient in gradients:
        p.grad = tensor(gradient)
        optimizer.step()
        assert optimizer.backends_used == {backend}
    return p, optimizer
