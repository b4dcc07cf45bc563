"""The specs and built packages of earlier releases give what they gave, and between them use the whole interface."""

import inspect
import json
import re
from types import SimpleNamespace

import pytest
import torch

from optdsl.optim import Monitored
from optdsl.runtime import v1, v2
from optdsl.runtime.eager import ops
from tests.compatibility import problem
from tests.compatibility.interface import names_in_c
from tests.compatibility.packages import RULES, SPECS
from tests.compatibility.problem import after, assert_same_move, before, weights
from tests.compatibility.releases import RELEASES, import_frozen, recorded

each_rule = pytest.mark.parametrize(("release", "name", "run"), recorded("runs.pt", "package") + recorded("further.pt"))
PACKAGE_OF = {name: package for package, rules in RULES.items() for name in rules}

# For each part of the interface: the files of a package that use it, and how they spell a use.
USES = {
    "v1": ("*.py", r"(?<!\.)\bruntime\.(\w+)"),
    "v2": ("*.py", r"(?<!\.)\bruntime\.(\w+)"),
    "triton.v1": ("*_triton.py", r"\bops\.(\w+)"),
    "eager.ops": ("*_eager.py", r"\bops\.(\w+)"),
    "Frame": ("*_eager.py", r"\bframe\.(\w+)"),
    "optdsl_v1.h": ("*.c", r"\b(?:od|OD)_\w+"),
}
# The compiler cannot emit these, so no package depends on them. `Value` is an alias for annotations, and the
# fields are what `Frame`'s own methods read.
NEVER_EMITTED = {"eager.ops": {"Value"}, "Frame": {"shape", "dtype", "device", "indices", "failures"}}


def assert_runs_as_recorded(module, name, run, backend):
    shapes, arguments = RULES[PACKAGE_OF[name]][name]
    params = weights(shapes, torch.float32, "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")
    optimizer = getattr(module, name)(params, backend=backend, **arguments)
    start = [weight.detach() for weight in weights(shapes, torch.float32)]
    assert_same_move(problem.use(optimizer, params, before()), run["first"], start)
    assert_same_move(problem.use(optimizer, params, after()), run["later"], start)
    assert optimizer.backends_used == {backend}


@pytest.mark.parametrize("backend", ["eager", "c", "triton"])
@each_rule
def test_a_built_package(release, name, run, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    assert_runs_as_recorded(import_frozen(release, PACKAGE_OF[name]), name, run, backend)


@each_rule
def test_a_spec_under_this_compiler(release, name, run):
    assert_runs_as_recorded(import_frozen(release, f"specs/{SPECS[PACKAGE_OF[name]]}"), name, run, "eager")


@pytest.mark.parametrize(("release", "name", "run"), [c for c in recorded("further.pt") if "Draws" in c.id])
def test_a_built_rule_as_a_base(release, name, run):
    monitored = Monitored(getattr(import_frozen(release, PACKAGE_OF[name]), name))
    assert_runs_as_recorded(SimpleNamespace(**{name: monitored}), name, run, "eager")
    assert monitored([torch.ones(2, 2)], momentum=0.25).defaults["beta"] == 0.25


def interface(release):
    return json.loads((release / "interface.json").read_text(encoding="utf-8"))


def promised(release, part):
    names = set(interface(release)[part])
    assert names
    return names - NEVER_EMITTED.get(part, set())


def mentioned(files, pattern):
    """Outside comments, where a built file quotes its spec."""
    comments = {".py": "#.*", ".c": "//.*", ".h": "//.*"}
    texts = (re.sub(comments[file.suffix], "", file.read_text(encoding="utf-8")) for file in files)
    return {name for text in texts for name in re.findall(pattern, text)}


def used(release, part, packages):
    files, pattern = USES[part]
    return mentioned((file for package in packages for file in (release / package).rglob(files)), pattern)


def offered(part):
    if part == "optdsl_v1.h":
        return names_in_c()
    if part == "triton.v1":
        return set(dir(pytest.importorskip("optdsl.runtime.triton.v1")))
    if part == "Frame":
        return {*dir(v1.Frame), *inspect.signature(v1.Frame).parameters}
    return set(dir({"v1": v1, "v2": v2, "eager.ops": ops}[part]))


@pytest.mark.parametrize(
    ("release", "part"), [pytest.param(r, part, id=f"{r.name}-{part}") for r in RELEASES for part in interface(r)]
)
class TestTheInterface:
    def test_the_frozen_packages_use_every_name(self, release, part):
        # A name that the compiler has stopped emitting is still run by an earlier release's package.
        names = {name for each in RELEASES[: RELEASES.index(release) + 1] for name in used(each, part, SPECS)}
        assert promised(release, part) - names == set()
        assert names & NEVER_EMITTED.get(part, set()) == set()

    def test_every_name_still_exists(self, release, part):
        assert promised(release, part) - offered(part) == set()


def test_a_name_that_no_package_uses_is_found():
    release = problem.FROZEN / "0.1.0"
    unused = {part: promised(release, part) - used(release, part, ["user_optimizers"]) for part in interface(release)}
    assert "load_lead" in unused["triton.v1"] and "pow" in unused["eager.ops"]
    assert "indicator" in unused["Frame"] and "od_both" in unused["optdsl_v1.h"]
