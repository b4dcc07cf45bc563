"""Rules that `torch.optim` also has: the same signatures, results, state and checkpoints."""

import inspect
import io

import pytest
import torch

from optdsl import optim
from tests.catalogue.problem import (
    MATRICES,
    SHAPES,
    STEPS,
    assert_same_path,
    assert_same_state,
    case_id,
    float64_scalars,
    start,
    train,
)

ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
OTHER_HYPERPARAMETERS = {
    "SGD": [
        {"lr": 0.02, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1},
        {"lr": 0.02, "momentum": 0.8, "nesterov": True, "maximize": True},
    ],
    "AdamW": [{**ADAM, "amsgrad": True}],
    "Adam": [{**ADAM, "amsgrad": True}, {**ADAM, "decoupled_weight_decay": True}],
    "NAdam": [{**ADAM, "momentum_decay": 0.1}, {**ADAM, "decoupled_weight_decay": True}],
    "Adamax": [ADAM],
    "Adagrad": [{"lr": 0.1, "lr_decay": 0.05, "weight_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 1e-3}],
    "Adadelta": [{"lr": 0.5, "rho": 0.8, "eps": 1e-3, "weight_decay": 0.1}],
    "RMSprop": [{"lr": 0.003, "alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.7, "centered": True}],
    "Rprop": [{"lr": 0.02, "etas": (0.4, 1.5), "step_sizes": (0.005, 0.05)}],
    "ASGD": [{"lr": 0.05, "lambd": 0.1, "alpha": 0.5, "t0": 10, "weight_decay": 0.1}],
    "Adafactor": [{"lr": 0.2, "beta2_decay": -0.5, "eps": (0.1, 0.9), "d": 1.1, "weight_decay": 0.1}],
    "Muon": [
        {"lr": 0.01, "weight_decay": 0.0, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
        {"lr": 0.01, "nesterov": False, "ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 3, "eps": 1e-3},
    ],
}
CASES = [(name, kwargs) for name, others in OTHER_HYPERPARAMETERS.items() for kwargs in [{}, *others]]
FULLEST_CASES = [(name, others[0]) for name, others in OTHER_HYPERPARAMETERS.items()]
OPTIONS = {"maximize", "foreach", "fused", "capturable", "differentiable"}


def shapes(name):
    return MATRICES if name == "Muon" else SHAPES


def tolerance(name, exact=1e-9):
    """Muon iterates in bfloat16, where the order of the roundings shows."""
    return 0.04 if name == "Muon" else exact


def reference(name, kwargs, steps=range(STEPS)):
    with float64_scalars():
        optimizer = getattr(torch.optim, name)(start(shapes(name)), **kwargs)
        return optimizer, train(optimizer, steps, gaps=True)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("name", OTHER_HYPERPARAMETERS)
def test_signature(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (optim, torch.optim))
    assert theirs.keys() <= ours.keys()
    expected = [(a.name, a.default) for a in theirs.values() if a.name not in OPTIONS]
    assert [(a.name, a.default) for a in ours.values()][: len(expected)] == expected


@pytest.mark.parametrize(
    ("name", "kwargs", "backend"),
    [(*case, backend) for case in CASES for backend in ["eager", "c"]]
    + [(name, kwargs, "triton") for name, kwargs in CASES if name in ("SGD", "AdamW")],
    ids=case_id,
)
def test_results_and_state(name, kwargs, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the problem is on the CPU, where Triton needs its interpreter")
    theirs, expected = reference(name, kwargs)
    ours = getattr(optim, name)(start(shapes(name)), backend=backend, **kwargs)
    assert_same_path(train(ours, gaps=True), expected, tolerance(name))
    assert ours.backends_used == {backend}
    assert_same_state(ours, theirs, tolerance(name))
    for index, state in ours.state_dict()["state"].items():
        expected_state = {"step": state["step"], **theirs.state_dict()["state"].get(index, {})}
        assert {key: value.shape for key, value in state.items()} == {k: v.shape for k, v in expected_state.items()}
        assert state["step"] == expected_state["step"]


@pytest.mark.parametrize(("name", "kwargs"), FULLEST_CASES, ids=case_id)
@pytest.mark.parametrize(("saver", "loader"), [(torch.optim, optim), (optim, torch.optim)], ids=["in", "out"])
def test_a_checkpoint_crosses_over(name, kwargs, saver, loader):
    _, expected = reference(name, kwargs)
    params = start(shapes(name))
    with float64_scalars():
        first = getattr(saver, name)(params, **kwargs)
        train(first, range(20), gaps=True)
        second = getattr(loader, name)(params)  # The hyperparameters come from the checkpoint.
        second.load_state_dict(through_a_file(first.state_dict()))
        train(second, range(20, STEPS), gaps=True)
    assert_same_path(params, expected, tolerance(name))


@pytest.mark.parametrize("name", OTHER_HYPERPARAMETERS)
def test_float32_kernels(name):
    theirs = getattr(torch.optim, name)(start(shapes(name), torch.float32))
    ours = getattr(optim, name)(start(shapes(name), torch.float32), backend="c")
    assert_same_path(train(ours), train(theirs), tolerance(name, 1e-4))
    assert ours.backends_used == {"c"}


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("shape", [(4, 16), (16, 4)])
def test_muons_spectral_factor_is_not_clamped(shape, backend):
    def moved(cls, **kwargs):
        param = torch.zeros(shape, dtype=torch.float64)
        param.grad = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        cls([param], **kwargs).step()
        return param

    def factor(cls, **kwargs):
        """Against the same class's default, so that the roundings of the iteration cancel."""
        return float(moved(cls, adjust_lr_fn="spectral_unclamped", **kwargs).norm() / moved(cls, **kwargs).norm())

    expected = factor(torch.optim.Muon) if torch.__version__ >= "2.14" else min(1, shape[0] / shape[1]) ** 0.5
    assert factor(optim.Muon, backend=backend) == pytest.approx(expected, rel=1e-6)
