"""The wrappers' passes are generated kernels, which follow the base's rounding, seed and remainders."""

import pytest
import torch

from optdsl.optim import SGD, AdamW, Lookahead, Scout
from optdsl.runtime.backend.kernel_runner import KernelRunner
from tests.triton.problem import INTERPRETER
from tests.wrappers.helpers import assert_same, make_params, params_of, run

pytestmark = [pytest.mark.parametrize("wrap", [Lookahead, Scout]), pytest.mark.filterwarnings("error")]


def descend(wrap, dtype, steps, seed=0, **options):
    param = torch.ones(4096, dtype=dtype, requires_grad=True)
    optimizer = wrap(SGD([{"params": [param], "rounding_seed": seed}], lr=2**-13, **options), 0.25)
    for step in range(steps):
        param.grad = torch.full_like(param, 1 + step % 3)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_with_kahan_the_slow_weights_are_float32s(wrap, dtype, backend):
    narrow, wide = descend(wrap, dtype, 62, rounding="kahan", backend=backend), descend(wrap, torch.float32, 62)
    found, expected = (each.state_dict()["state"][0]["wrapper_slow"] for each in (narrow, wide))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    assert (1 - expected).min() > 3e-3
    torch.testing.assert_close(params_of(narrow)[0], params_of(wide)[0].to(dtype), rtol=0, atol=0)


def test_slow_weights_start_with_the_remainder_of_a_run_that_began_unwrapped(wrap):
    param = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    (base := SGD([param], lr=2**-12, rounding="kahan")).step()
    (optimizer := wrap(base)).step()
    assert optimizer.state_dict()["state"][0]["wrapper_slow"].tolist() == [1 - 2**-12] * 8


def test_the_seed_picks_the_bits_and_both_weights_get_the_same(wrap):
    def synchronised(seed):
        param = torch.ones(4096, dtype=torch.bfloat16, requires_grad=True)
        param.grad = torch.full_like(param, -(2**-7))  # one ulp, so the base rounds nothing
        optimizer = wrap(SGD([{"params": [param], "rounding_seed": seed}], lr=1, rounding="stochastic"), 0.5, 1)
        optimizer.step()
        assert torch.equal(optimizer.state_dict()["state"][0]["wrapper_slow"], param)
        return param

    assert torch.equal(synchronised(1), synchronised(1))
    assert (synchronised(1) != synchronised(2)).float().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_wrappers_bits_are_independent_of_those_inside_it(wrap, depth):
    param = torch.ones(100_000, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.full_like(param, -(2**-8))  # half an ulp
    optimizer = SGD([param], lr=1, rounding="stochastic")
    for _ in range(depth):
        optimizer = wrap(optimizer, 0.5, 1)
    optimizer.step()
    assert (param > 1).float().mean().item() == pytest.approx(0.5 ** (depth + 1), abs=0.01)


@pytest.mark.parametrize("backend", ["eager", "c", pytest.param("triton", marks=INTERPRETER)])
def test_the_passes_run_on_the_bases_back_end(wrap, backend, monkeypatch):
    expected = wrap(torch.optim.AdamW(make_params(torch.float64), lr=0.1), 0.1, 4)
    run(expected, range(5))
    ran, start = set(), KernelRunner.start
    monkeypatch.setattr(
        KernelRunner,
        "start",
        lambda r, *given: ran.add((r.work.rule.name, type(r).__name__)) or start(r, *given),
    )
    optimizer = wrap(AdamW(make_params(torch.float64), lr=0.1, backend=backend), 0.1, 4)
    run(optimizer, range(5))
    runner = f"{backend.title()}Runner"
    assert ran == (set() if backend == "eager" else {("AdamW", runner), ("SlowWeights", runner)})
    torch.testing.assert_close(params_of(optimizer), params_of(expected), rtol=0, atol=1e-12)


def test_a_rate_of_one_keeps_the_bases_weights_exactly(wrap):
    params, twins = make_params(), make_params()
    run(wrap(AdamW(params, lr=3.0), 1.0, 3), range(7))
    run(AdamW(twins, lr=3.0), range(7))
    assert_same(params, twins)


def test_a_remainder_that_a_pass_lays_out_anew_reaches_the_base(wrap):
    param = torch.ones(2, 3, 2, 2, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    (optimizer := wrap(SGD([param], lr=2**-12, rounding="kahan"))).step()
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    optimizer.sync_params()
    assert not optimizer.state[param]["param_remainder"].any()
