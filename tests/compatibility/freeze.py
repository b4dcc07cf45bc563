"""Writes this release's checkpoints, pickles and specs, which every later release must load and run.

    python -m tests.compatibility.freeze [--replace]

Run it once for each release. `--replace` is for a version that has not been published yet.
"""

import argparse
import copy
import shutil
import tempfile
from pathlib import Path

import optdsl_generated
import torch

from optdsl import __version__, optim
from tests.compatibility import assignments, packages, pickles, problem, sharded, wrappers
from tests.compatibility.problem import after, before, train, weights


def record(optimizer, params, scheduler=None):
    saved = {"weights": train(optimizer, params, before(), scheduler)}
    saved |= copy.deepcopy({"optimizer": optimizer.state_dict(), "scheduler": scheduler and scheduler.state_dict()})
    return saved | {"later": train(optimizer, params, after(), scheduler)}


def record_rule(name):
    cls = getattr(optim, name)
    params = weights(problem.shapes_for(cls), torch.float64)
    return record(cls(params, backend="eager", chunks=1), params)


def record_format(shapes, dtype, make):
    params = weights(shapes, dtype)
    optimizer = make(params, "c")
    return record(optimizer, params, problem.scheduled(optimizer))


def record_functional(name):
    form, tensors = getattr(optim, name).functional(), [w.detach() for w in weights(problem.SMALL, torch.float64)]
    tensors, state = problem.functional_steps(form, tensors, None, before())
    flat = {key: value for i, each in enumerate(state) for key, value in form.state_flatten(f"w{i}", each).items()}
    return {"weights": tensors, "flat": flat, "later": problem.functional_steps(form, tensors, state, after())[0]}


def write(release):
    runs = {
        "rules": {name: record_rule(name) for name in optdsl_generated.__all__},
        "formats": {name: record_format(*case) for name, case in problem.FORMATS.items()},
        "functional": {name: record_functional(name) for name in problem.FUNCTIONAL},
        "package": packages.record("user_rules.py"),
    }
    torch.save(runs, release / "runs.pt")
    for job in (assignments, packages, wrappers, pickles, sharded):
        job.write(release)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true")
    release = problem.FROZEN / __version__
    if not parser.parse_args().replace and release.exists():
        parser.error(f"{release} exists: raise the version, or pass --replace if this one is not published")
    with tempfile.TemporaryDirectory() as temporary:
        (draft := Path(temporary) / release.name).mkdir()
        write(draft)
        shutil.rmtree(release, ignore_errors=True)
        shutil.copytree(draft, release)
    print(f"Wrote {release}")


if __name__ == "__main__":
    main()
