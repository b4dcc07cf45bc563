"""Freezes a user's specs, and the results of the packages that are built from them."""

import shutil
import tempfile
from pathlib import Path

import torch

from tests.compatibility import problem
from tests.compatibility.problem import after, before, weights
from tests.support.spec_text import build, import_file

# Shapes and arguments, by spec and rule. Files of earlier releases depend on them: add, and change nothing.
RULES = {
    "user_rules.py": problem.USER_RULES,
    "further_rules.py": {"Conditions": (problem.SMALL, {}), "Stacks": (problem.MATRICES, {})},
    "matrix_rules.py": dict.fromkeys(("Factors", "Draws", "MeasuredDraws"), (problem.MATRICES, {})),
}


def _record(cls, shapes, arguments):
    params = weights(shapes, torch.float32)
    optimizer = cls(params, backend="eager", chunks=1, **arguments)
    first = problem.use(optimizer, params, before())
    return {"first": first, "later": problem.use(optimizer, params, after())}


def record(spec):
    """Returns the run of each rule."""
    with tempfile.TemporaryDirectory() as temporary:
        built = import_file(build([Path(__file__).with_name(spec)], Path(temporary)) / "__init__.py")
        return {name: _record(getattr(built, name), *case) for name, case in RULES[spec].items()}


def write(release):
    torch.save(record("further_rules.py") | record("matrix_rules.py"), release / "further.pt")
    (release / "specs").mkdir()
    for name in (*RULES, "matrix_rules.followed.toml"):
        shutil.copyfile(Path(__file__).with_name(name), release / "specs" / name)
