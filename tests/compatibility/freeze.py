"""Writes this release's checkpoints and built package, which every later release must load and run.

    python -m tests.compatibility.freeze [--replace]

Run it once for each release. `--replace` is for a version that has not been published yet.
"""

import argparse
import copy
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import optdsl_generated
import torch

from optdsl import optim
from tests.compatibility import problem
from tests.compatibility.problem import after, before, train, weights


def import_package(release):
    name = f"user_optimizers_{release.name.replace('.', '_')}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, release / "user_optimizers" / "__init__.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def record(optimizer, params, scheduler=None):
    saved = {"weights": train(optimizer, params, before(), scheduler)}
    saved |= copy.deepcopy({"optimizer": optimizer.state_dict(), "scheduler": scheduler and scheduler.state_dict()})
    return saved | {"later": train(optimizer, params, after(), scheduler)}


def record_rule(name):
    cls = getattr(optim, name)
    params = weights(problem.shapes_for(cls), torch.float64)
    return record(cls(params, backend="eager"), params)


def record_format(shapes, dtype, make):
    params = weights(shapes, dtype)
    optimizer = make(params, "c")
    return record(optimizer, params, problem.scheduled(optimizer))


def record_functional(name):
    form, tensors = getattr(optim, name).functional(), [w.detach() for w in weights(problem.SMALL, torch.float64)]
    tensors, state = problem.functional_steps(form, tensors, None, before())
    flat = {key: value for i, each in enumerate(state) for key, value in form.state_flatten(f"w{i}", each).items()}
    return {"weights": tensors, "flat": flat, "later": problem.functional_steps(form, tensors, state, after())[0]}


def record_user_rule(cls, shapes, arguments):
    params = weights(shapes, torch.float32)
    optimizer = cls(params, backend="eager", **arguments)
    first = problem.use(optimizer, params, before())
    return {"first": first, "later": problem.use(optimizer, params, after())}


def write(release):
    specs = Path(__file__).with_name("user_rules.py")
    subprocess.run([sys.executable, "-m", "optdsl", "build", specs, "-o", release / "user_optimizers"], check=True)
    package = import_package(release)
    runs = {
        "rules": {name: record_rule(name) for name in optdsl_generated.__all__},
        "formats": {name: record_format(*case) for name, case in problem.FORMATS.items()},
        "functional": {name: record_functional(name) for name in problem.FUNCTIONAL},
        "package": {name: record_user_rule(getattr(package, name), *case) for name, case in problem.USER_RULES.items()},
    }
    torch.save(runs, release / "runs.pt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true")
    release = problem.FROZEN / importlib.metadata.version("optdsl")
    if not parser.parse_args().replace and release.exists():
        parser.error(f"{release} exists: raise the version, or pass --replace if this one is not published")
    with tempfile.TemporaryDirectory() as temporary:
        write(draft := Path(temporary) / release.name)
        shutil.rmtree(release, ignore_errors=True)
        shutil.copytree(draft, release, ignore=shutil.ignore_patterns("__pycache__"))
    print(f"Wrote {release}")


if __name__ == "__main__":
    main()
