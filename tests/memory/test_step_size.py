"""Storage keeps the size of the steps, or the optimizer gives one warning that names the cure."""

import sys
import warnings

import pytest
import torch

from benchmarks import step_size
from optdsl import optim
from optdsl.runtime.params.hazards import StorageWarning
from tests.support.spec_text import ROUTES, write

pytestmark = pytest.mark.filterwarnings("error")
BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
NEAREST = {"rounding": "nearest"}


def weights(dtype, shape=(16, 256)):
    param = torch.ones(shape, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param


def said(cls, dtype, **arguments):
    """The warnings of some steps, between which the optimizer has to prepare again."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer = cls([weights(dtype)], backend="eager", **arguments)
        for _ in range(2):
            optimizer.step()
            for method in cls._rule.methods[1:]:
                getattr(optimizer, method.name)()
            optimizer.add_param_group({"params": [weights(dtype)]})
    assert all(warning.category is UserWarning for warning in caught)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("name", "dtype", "arguments", "words"),
    [
        ("SGD", BF16, NEAREST, ["Weights in bfloat16", 'rounding="stochastic"']),
        ("AdamW", FP16, NEAREST, ["Weights in float16", 'rounding="kahan"']),
        ("AdamW", BF16, NEAREST, ["Weights in bfloat16", "'exp_avg_sq' in bfloat16 stalls"]),
        ("AdamW", FP32, NEAREST | {"state_dtype": BF16}, ["'exp_avg_sq'", 'rounding="stochastic"']),
        ("AdamW", FP32, NEAREST | {"state_dtype": BF16, "amsgrad": True}, ["stalls", "pass state_dtype=torch.float32"]),
        ("AdamW", FP32, {"state_dtype": FP16, "rounding": "stochastic"}, ["underflows"]),
        ("AdamW", FP32, {"state_dtype": INT8, "amsgrad": True}, ["'max_exp_avg_sq'", "state_dtype=torch.float32"]),
        ("TAdam", BF16, {"rounding": "kahan", "amsgrad": True}, ["running extreme"]),
        ("Prodigy", BF16, {"rounding": "stochastic"}, ["'d_max'", 'rounding="kahan"']),
        ("Adagrad", FP32, NEAREST | {"state_dtype": BF16}, ["'sum' in bfloat16 stalls"]),
        ("SGD", FP32, NEAREST | {"state_dtype": BF16, "momentum": 0.99}, ["'momentum_buffer'"]),
        ("SophiaG", FP32, NEAREST | {"state_dtype": BF16, "betas": (0.9, 0.99)}, ["'hessian'"]),
        ("RMSprop", FP32, {"state_dtype": INT8, "centered": True}, ["finfo(square_avg).eps"]),
        ("Lion", FP32, {"state_dtype": "int4"}, ["'exp_avg' in 4 bits", "shorten", "state_dtype=torch.int8"]),
        ("SGD", FP32, {"state_dtype": "int4", "momentum": 0.999}, ["more than 0.99", "state_dtype=torch.int8"]),
    ],
)
def test_unsafe_storage_gets_one_warning(name, dtype, arguments, words):
    (message,) = said(getattr(optim, name), dtype, **arguments)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("name", "dtype", "arguments"),
    [
        ("AdamW", FP32, {"amsgrad": True}),
        ("AdamW", BF16, {"rounding": "stochastic", "state_dtype": INT8}),
        ("AdamW", BF16, {"rounding": "kahan", "state_dtype": FP32, "amsgrad": True}),
        ("AdamW", FP16, {"rounding": "stochastic", "amsgrad": True}),
        ("AdamW", FP32, {"state_dtype": BF16, "betas": (0.8, 0.9)}),
        ("SGD", FP32, {"state_dtype": BF16, "momentum": 0.9}),
        ("RMSprop", FP32, {"state_dtype": INT8}),
        ("AdamW", BF16, {"rounding": "kahan8", "state_dtype": "int4"}),
        ("Prodigy", BF16, {"rounding": "kahan"}),
        ("Adagrad", FP32, {"state_dtype": INT8}),
        ("Adafactor", BF16, {"rounding": "kahan"}),
        ("AdamWScheduleFree", BF16, {"rounding": "stochastic"}),
    ],
)
def test_safe_storage_is_silent(name, dtype, arguments):
    assert said(getattr(optim, name), dtype, **arguments) == []


def test_frozen_weights_are_not_warned_of():
    optim.AdamW([weights(FP32), torch.ones(3, dtype=BF16)], backend="eager").step()


def test_the_warning_comes_before_anything_changes():
    optimizer = optim.SGD([param := weights(BF16)], lr=0.5, momentum=0.9, backend="eager", **NEAREST)
    with pytest.raises(UserWarning, match="rounding"):
        optimizer.step()
    assert param.eq(1).all() and not optimizer.state
    optimizer.param_groups[0]["rounding"] = "kahan"
    optimizer.step()
    assert param.eq(0.5).all()


def test_an_unchanged_step_does_not_look_again(monkeypatch):
    optimizer = optim.AdamW([weights(FP32)], backend="eager")
    optimizer.step()
    monkeypatch.delattr(StorageWarning, "check")
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.step()


def test_stepping_in_backward_warns_once():
    model = torch.nn.Linear(4, 4, dtype=BF16)
    optimizer = optim.SGD(model.parameters(), backend="eager", **NEAREST)
    optim.step_in_backward(optimizer)
    with pytest.warns(UserWarning, match="rounding") as caught:
        model(torch.ones(4, dtype=BF16)).sum().backward()
    assert len(caught) == 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_users_rule_is_judged_by_what_it_does(route, tmp_path):
    text = """
    @rule
    def Mine(p, g, top, *, lr=0.1, floored=False):
        top = maximum(top, abs(g))
        p = p - lr * g / (top + finfo(p).eps if floored else top)
    """
    cls = ROUTES[route](write(tmp_path, text)).Mine
    assert "'top' in 8 bits" in said(cls, FP32, state_dtype=INT8)[0]
    assert "finfo(p).eps" in said(cls, BF16, rounding="kahan", state_dtype=FP32, floored=True)[0]
    assert said(cls, BF16, rounding="kahan", state_dtype=FP32) == []
    assert said(cls, FP32, state_dtype=BF16, **NEAREST) == said(cls, BF16) == []


@pytest.mark.parametrize("shape", [(16, 256), (4096,)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_adafactors_floor_is_that_of_float32(dtype, shape):
    def move(dtype):
        param = weights(dtype, shape)
        param.grad.fill_(2.0**-13)
        optim.Adafactor([param], lr=0.125, rounding="kahan", backend="eager").step()
        return 1 - param.detach().float()

    torch.testing.assert_close(move(dtype), move(FP32), rtol=0, atol=2.0**-8)  # the spacing of bfloat16


def run_benchmark(monkeypatch, *formats):
    arguments = ["--rules", "AdamW", "Adafactor", "--steps", "1000", "--formats", *formats]
    monkeypatch.setattr(sys, "argv", ["step_size", *arguments])
    step_size.main()


def test_a_sample_of_the_benchmark_holds(monkeypatch, capsys):
    run_benchmark(monkeypatch, "bf16, nearest", "bf16, kahan", "8-bit state", "4-bit state")
    assert "12 runs, of which 6 gave no warning" in capsys.readouterr().out


def test_the_benchmark_fails_without_the_warning(monkeypatch):
    monkeypatch.setattr(StorageWarning, "check", lambda *_: None)
    with pytest.raises(SystemExit, match="3 runs"):
        run_benchmark(monkeypatch, "bf16, nearest")
