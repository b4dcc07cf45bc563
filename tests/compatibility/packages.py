"""Freezes a user's specs, the packages built from them, and the results of the second package."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch

from tests.compatibility import problem
from tests.compatibility.problem import after, before, weights
from tests.compatibility.releases import import_frozen

SPECS = {
    "user_optimizers": "user_rules.py",
    "further_optimizers": "further_rules.py",
    "matrix_optimizers": "matrix_rules.py",
}
# Shapes and arguments, by package and rule. Files of earlier releases depend on them: add, and change nothing.
RULES = {
    "user_optimizers": problem.USER_RULES,
    "further_optimizers": {"Conditions": (problem.SMALL, {}), "Stacks": (problem.MATRICES, {})},
    "matrix_optimizers": dict.fromkeys(("Factors", "Draws", "MeasuredDraws"), (problem.MATRICES, {})),
}


def _record(cls, shapes, arguments):
    params = weights(shapes, torch.float32)
    optimizer = cls(params, backend="eager", **arguments)
    first = problem.use(optimizer, params, before())
    return {"first": first, "later": problem.use(optimizer, params, after())}


def build(release, package):
    """Returns the run of each rule."""
    specs = Path(__file__).with_name(SPECS[package])
    subprocess.run([sys.executable, "-m", "optdsl", "build", specs, "-o", release / package], check=True)
    built = import_frozen(release, package)
    return {name: _record(getattr(built, name), *case) for name, case in RULES[package].items()}


def write(release):
    torch.save(build(release, "further_optimizers") | build(release, "matrix_optimizers"), release / "further.pt")
    (release / "specs").mkdir()
    for name in (*SPECS.values(), "matrix_rules.followed.toml"):
        shutil.copyfile(Path(__file__).with_name(name), release / "specs" / name)
