"""What earlier releases wrote still loads, runs and gives what it gave. freeze.py writes the files."""

import pytest
import torch

from optdsl import optim
from optdsl.runtime.state_dicts import FORMAT
from tests.compatibility import problem
from tests.compatibility.freeze import import_package
from tests.compatibility.problem import after, assert_same_move, before, train, weights
from tests.support.same_bits import assert_same_bits

RUNS = {path.parent: torch.load(path, weights_only=True) for path in sorted(problem.FROZEN.glob("*/runs.pt"))}


def frozen(kind):
    cases = [
        pytest.param(release, name, run, id=f"{release.name}-{name}")
        for release, runs in RUNS.items()
        for name, run in runs[kind].items()
    ]
    assert cases
    return pytest.mark.parametrize(("release", "name", "run"), cases)


def resumed(run):
    return [weight.clone().requires_grad_() for weight in run["weights"]]


@frozen("rules")
def test_a_checkpoint_of_each_rule(release, name, run):
    params = resumed(run)
    optimizer = getattr(optim, name)(params, backend="eager")
    optimizer.load_state_dict(run["optimizer"])
    # Products in bfloat16 depend on the CPU.
    share = 0.05 if any(stage.torch_code for stage in optimizer._rule.step.stages) else 1e-7
    assert_same_move(train(optimizer, params, after()), run["later"], run["weights"], share)


@frozen("formats")
def test_storage_formats_wrappers_and_the_scheduler(release, name, run):
    params = resumed(run)
    optimizer = problem.FORMATS[name][2](params, "c")
    scheduler = problem.scheduled(optimizer)
    optimizer.load_state_dict(run["optimizer"])
    scheduler.load_state_dict(run["scheduler"])
    if run["optimizer"]["param_groups"][0]["optdsl"].endswith(f"/{FORMAT}"):
        assert_same_bits(optimizer.state_dict(), run["optimizer"])
    # In 16 bits this is less than one rounding, so the random bits and the codes must be what they were.
    assert_same_move(train(optimizer, params, after(), scheduler), run["later"], run["weights"], 1e-4)


@frozen("functional")
def test_flat_state_of_the_functional_form(release, name, run):
    form = getattr(optim, name).functional()
    state = [form.state_unflatten(f"w{place}", run["flat"]) for place in range(len(run["weights"]))]
    later, _ = problem.functional_steps(form, run["weights"], state, after())
    assert_same_move(later, run["later"], run["weights"], 1e-7)


@pytest.mark.parametrize("backend", ["eager", "c", "triton"])
@frozen("package")
def test_a_built_package(release, name, run, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    shapes, arguments = problem.USER_RULES[name]
    params = weights(shapes, torch.float32, "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")
    optimizer = getattr(import_package(release), name)(params, backend=backend, **arguments)
    start = [weight.detach() for weight in weights(shapes, torch.float32)]
    assert_same_move(problem.use(optimizer, params, before()), run["first"], start)
    assert_same_move(problem.use(optimizer, params, after()), run["later"], start)
    assert optimizer.backends_used == {backend}
