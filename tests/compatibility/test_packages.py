"""The specs of earlier releases compile, and give the weights that they gave then."""

from functools import cache

import pytest
import torch

from optdsl.optim import Monitored
from tests.compatibility import problem
from tests.compatibility.packages import RULES
from tests.compatibility.problem import after, assert_same_move, before, weights
from tests.compatibility.releases import recorded
from tests.support.spec_text import build, import_file

each_rule = pytest.mark.parametrize(("release", "name", "run"), recorded("runs.pt", "package") + recorded("further.pt"))
SPEC_OF = {name: spec for spec, rules in RULES.items() for name in rules}
import_once = cache(import_file)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a rule's class, from a package that this compiler builds from the release's spec."""

    @cache
    def package(spec):
        return import_file(build([spec], tmp_path_factory.mktemp("built")) / "__init__.py")

    return lambda release, name: getattr(package(release / "specs" / SPEC_OF[name]), name)


def assert_runs_as_recorded(cls, name, run, backend):
    shapes, arguments = RULES[SPEC_OF[name]][name]
    params = weights(shapes, torch.float32, "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")
    optimizer = cls(params, backend=backend, chunks=1, **arguments)
    start = [weight.detach() for weight in weights(shapes, torch.float32)]
    assert_same_move(problem.use(optimizer, params, before()), run["first"], start)
    assert_same_move(problem.use(optimizer, params, after()), run["later"], start)
    assert optimizer.backends_used == {backend}


@pytest.mark.parametrize("backend", ["eager", "c", "triton"])
@each_rule
def test_a_built_spec(built, release, name, run, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    assert_runs_as_recorded(built(release, name), name, run, backend)


@each_rule
def test_an_imported_spec(release, name, run):
    assert_runs_as_recorded(getattr(import_once(release / "specs" / SPEC_OF[name]), name), name, run, "eager")


@pytest.mark.parametrize(("release", "name", "run"), [c for c in recorded("further.pt") if "Draws" in c.id])
def test_a_built_rule_as_a_base(built, release, name, run):
    monitored = Monitored(built(release, name))
    assert_runs_as_recorded(monitored, name, run, "eager")
    assert monitored([torch.ones(2, 2)], momentum=0.25).defaults["beta"] == 0.25
