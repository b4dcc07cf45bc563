"""Scout's rate where updates do not vary, and both wrappers on 16-bit weights."""

import pytest
import torch
from torch.optim import SGD

from optdsl.optim.wrapper import Lookahead, Scout
from tests.wrappers.helpers import assert_same, coherence, copies, make_params, run

HALVES = [torch.bfloat16, torch.float16]


def rate_and_history(param, updates):
    """The rate at which Scout synchronises after these updates, and the weights on the way."""
    base = SGD([param], lr=1)
    history = copies([param])
    base.register_step_post_hook(lambda *_: history.append(param.detach().clone()))
    optimizer = Scout(base, 0.0, len(updates))
    for update in updates:
        param.grad = -update.to(param.dtype)
        optimizer.step()
    start, fast, synchronised = history[0].double(), history[-1].double(), param.double()
    return (((synchronised - start) * (fast - start)).sum() / (fast - start).square().sum()).item(), history


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES])
def test_constant_updates_keep_sync_rate_despite_rounding(dtype):
    params, twins = make_params(dtype, [(500,)]), make_params(dtype, [(500,)])
    for wrap, own in ((Scout, params), (Lookahead, twins)):
        own[0].grad = torch.full_like(own[0], 0.037)
        optimizer = wrap(SGD(own, lr=1), 0.01, 20)
        for _ in range(40):
            optimizer.step()
    assert_same(params, twins)


def test_a_period_of_one_is_lookahead():
    params, twins = make_params(), make_params()
    run(Scout(SGD(params, lr=0.1), 0.3, 1), range(3))
    run(Lookahead(SGD(twins, lr=0.1), 0.3, 1), range(3))
    assert_same(params, twins)


def test_weights_that_stand_still_or_diverge_do_not_change_the_rate():
    params, twins = make_params(torch.float64), make_params(torch.float64)
    frozen, unused, dead = torch.ones(3), torch.ones(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    diverged = torch.tensor([torch.nan, torch.inf], requires_grad=True)
    dead.grad, diverged.grad = torch.zeros(3), torch.ones(2)
    run(Scout(SGD([*params, frozen, unused, dead, diverged], lr=0.1), 0.0), range(12), params)
    run(Scout(SGD(twins, lr=0.1), 0.0), range(12))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-14)
    assert torch.cat([frozen, unused, dead]).tolist() == [1] * 6 + [0] * 3


def test_a_small_variation_of_a_large_update_is_measured():
    torch.manual_seed(0)
    rate, history = rate_and_history(torch.zeros(2000, requires_grad=True), 1 + 1e-4 * torch.randn(6, 2000))
    assert rate == pytest.approx(1 - coherence([history]), abs=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_the_rate_stays_in_range_when_squares_do_not(scale):
    torch.manual_seed(0)
    rate, _ = rate_and_history(torch.zeros(100, requires_grad=True), scale * torch.randn(6, 100))
    assert 0 <= rate <= 0.511


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("period", [6, 1000])
def test_statistics_of_16_bit_weights_follow_float64(dtype, period):
    torch.manual_seed(0)
    param = (1e-3 * torch.randn(2000)).to(dtype).requires_grad_()
    rate, history = rate_and_history(param, 1e-4 * torch.randn(period, 2000))
    assert rate == pytest.approx(1 - coherence([history]), abs=3e-3)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("wrap", [Lookahead, Scout])
@pytest.mark.parametrize(("rounding", "kept"), [("nearest", 0), ("stochastic", 0.3), ("kahan", 0.3)])
def test_a_step_of_one_ulp_survives_if_the_group_asks_for_it(dtype, wrap, rounding, kept):
    ulp = torch.finfo(dtype).eps
    moving, still = (torch.ones(20000, dtype=dtype, requires_grad=True) for _ in range(2))
    moving.grad = torch.full_like(moving, -ulp)
    generator_before = torch.get_rng_state()
    wrap(SGD([{"params": [moving, still], "rounding": rounding}], lr=1), 0.3, 1).step()
    assert (moving.double().mean().item() - 1) / ulp == pytest.approx(kept, abs=0.01)
    assert (still == 1).all()
    assert torch.equal(torch.get_rng_state(), generator_before)
