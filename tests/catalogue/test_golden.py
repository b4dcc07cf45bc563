"""The core rules against figures from Holocron, OLM and Burn, and their additions against the papers' formulas."""

import inspect
import json
from pathlib import Path

import pytest
import torch

from optdsl import optim
from tests.catalogue.problem import assert_same_path, float64_scalars, start, train

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
INPUTS = json.loads((GOLDEN / "inputs.json").read_text())
CASES = [
    pytest.param(name, case, id=f"{name}-{index}")
    for name in ["Lion", "Lamb", "Lars", "RAdam", "RaLars"]
    for index, case in enumerate(json.loads((GOLDEN / f"{name}.json").read_text())["cases"])
]
DEVICES = {"eager": "cpu", "c": "cpu", "triton": "cuda" if torch.cuda.is_available() else "cpu"}
ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
SIGNATURES = {
    "Lion": {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0, "use_triton": None},
    "Lamb": {**ADAM, "scale_clip": None, "bias_correction": False},
    "RAdam": {**ADAM, "decoupled_weight_decay": False, "rho_threshold": 4},
    "RaLars": {**ADAM, "force_adaptive_momentum": False, "scale_clip": None},
    "Lars": {
        "lr": 1e-3,
        "momentum": 0,
        "dampening": 0,
        "weight_decay": 0,
        "nesterov": False,
        "scale_clip": None,
        "trust_coefficient": 1,
        "scale_before_momentum": False,
    },
}


def tensor(values, backend="eager"):
    return torch.tensor(values, dtype=torch.float64, device=DEVICES[backend])


def after(cls, weights, gradients, backend, **kwargs):
    """The weights after a step on each gradient."""
    p = torch.nn.Parameter(tensor(weights, backend))
    optimizer = cls([p], backend=backend, **kwargs)
    for g in gradients:
        p.grad = tensor(g, backend)
        optimizer.step()
    assert optimizer.backends_used == {backend}
    return p.tolist()


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize(("name", "case"), CASES)
def test_golden_figures(name, case, backend):
    shapes = INPUTS["shapes"]
    params = [torch.nn.Parameter(tensor(w, backend).view(s)) for w, s in zip(INPUTS["params"], shapes, strict=True)]
    optimizer = getattr(optim, name)(params, backend=backend, **case["kwargs"])
    seen = {}
    for step, gradients in enumerate(INPUTS["grads"], start=1):
        for p, g in zip(params, gradients, strict=True):
            p.grad = None if g is None else tensor(g, backend).view(p.shape)
        optimizer.step()
        seen[str(step)] = [p.flatten().tolist() for p in params]
    assert optimizer.backends_used == {backend}
    torch.testing.assert_close({step: seen[step] for step in case["after"]}, case["after"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("backend", DEVICES)
def test_lion_gives_burns_figures(backend):
    p = torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0], device=DEVICES[backend]))
    optimizer = optim.Lion([p], lr=0.1, betas=(0.9, 0.99), weight_decay=0.1, backend=backend)
    for g, weights, momentum in [
        ([0.5, -0.25, 0.0], [0.89, -1.88, 2.97], [0.005, -0.0025, 0.0]),
        ([-0.1, 0.5, -2.0], [0.9811, -1.9612, 3.0403], [0.00395, 0.002525, -0.02]),
    ]:
        p.grad = p.new_tensor(g)
        optimizer.step()
        assert p.tolist() == pytest.approx(weights, rel=1e-6)
        assert optimizer.state[p]["exp_avg"].tolist() == pytest.approx(momentum, rel=1e-6)
    assert optimizer.backends_used == {backend}


@pytest.mark.parametrize("name", SIGNATURES)
def test_positional_arguments_and_defaults(name):
    arguments = inspect.signature(getattr(optim, name)).parameters.values()
    positional = [(a.name, a.default) for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD]
    assert positional == [("params", inspect.Parameter.empty), *SIGNATURES[name].items()]


@pytest.mark.parametrize("backend", ["eager", "c"])
class TestAdditions:
    def test_a_number_as_scale_clip_is_the_upper_bound(self, backend):
        # |p| = 5 is clipped to 2, so the weights move by lr * 2 along the unit update.
        for cls in (optim.Lars, optim.Lamb, optim.RaLars):
            assert after(cls, [3, 4], [[7, 0]], backend, lr=0.1, scale_clip=2) == pytest.approx([2.8, 4])

    def test_lars_clips_the_numerator_alone(self, backend):
        # r = 0.5 * 8 / (1 + 0.2 * 5) = 2 and d = (1.6, 0.8).
        kwargs = {"lr": 0.1, "weight_decay": 0.2, "scale_clip": (8, 9), "trust_coefficient": 0.5}
        assert after(optim.Lars, [3, 4], [[1, 0]], backend, **kwargs) == pytest.approx([2.68, 3.84])

    def test_lars_ratio_is_one_at_zero_weights_whatever_the_coefficient(self, backend):
        assert after(optim.Lars, [0, 0], [[1, 2]], backend, lr=0.1, trust_coefficient=0.5) == [-0.1, -0.2]

    def test_lars_can_scale_before_the_momentum(self, backend):
        # The buffer holds 10 / 2 * 2 = 10, then 0.5 * 10 + 9 / 3 * 3 = 14.
        kwargs = {"lr": 0.1, "momentum": 0.5, "scale_before_momentum": True}
        assert after(optim.Lars, [10], [[2], [3]], backend, **kwargs) == pytest.approx([7.6])

    def test_lamb_can_debias(self, backend):
        # Debiased, m / (sqrt(v) + eps) is g / (|g| + 1) = (0.6, 0.8), which has length 1.
        kwargs = {"lr": 0.1, "eps": 1.0, "bias_correction": True}
        assert after(optim.Lamb, [0, 5], [[1.5, 4]], backend, **kwargs) == pytest.approx([-0.3, 4.6])

    @pytest.mark.parametrize("decoupled", [False, True])
    def test_radam_is_torchs_at_threshold_5_without_eps(self, backend, decoupled):
        kwargs = {"lr": 0.01, "eps": 0.0, "weight_decay": 0.1, "decoupled_weight_decay": decoupled}
        optimizer = optim.RAdam(start(), rho_threshold=5, backend=backend, **kwargs)
        with float64_scalars():
            expected = train(torch.optim.RAdam(start(), **kwargs))
        assert_same_path(train(optimizer), expected, 1e-9)
        assert optimizer.backends_used == {backend}
