"""Wrappers and Combined around generated optimizers."""

import copy

import pytest
import torch

from optdsl.optim import (
    SGD,
    AdamW,
    AdamWScheduleFree,
    Combined,
    Lookahead,
    OneCycleScheduler,
    Prodigy,
    RaLars,
    Scout,
)
from tests.wrappers.helpers import Reference, assert_same, copies, make_params, params_of, run, set_grads, through_file


@pytest.mark.parametrize("wrap", [Lookahead, Scout])
def test_follows_the_definition_around_torchs_optimizer(wrap):
    params, twins = make_params(torch.float64), make_params(torch.float64)
    optimizer = wrap(AdamW(params, lr=0.1), 0.1, 4)
    run(optimizer, range(9))
    run(Reference(torch.optim.AdamW(twins, lr=0.1), 0.1, 4, wrap is Scout), range(9))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-12)
    assert optimizer.backends_used == optimizer.base_optimizer.backends_used != set()


STACKS = {
    "norms": (torch.float32, lambda p: Lookahead(RaLars(p, lr=0.1), 0.5, 3)),
    "shared state": (torch.float32, lambda p: Scout(Prodigy(p, d0=1e-2, backend="eager"), 0.1, 3)),
    "stochastic": (torch.bfloat16, lambda p: Scout(AdamW(p, 0.01, rounding="stochastic", backend="eager"), 0.1, 3)),
    "kahan": (torch.bfloat16, lambda p: Lookahead(AdamW(p, 0.01, rounding="kahan", backend="eager"), 0.5, 3)),
    "combined": (torch.float32, lambda p: Combined(Scout(RaLars(p[:2]), 0.1, 3), AdamW(p[2:]), max_grad_norm=1)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "make"), STACKS.values(), ids=STACKS)
def test_a_scheduled_run_resumes_and_copies_bit_for_bit(dtype, make):
    def train(scheduler, steps):
        for step in steps:
            run(scheduler.optimizer, [step])
            scheduler.step()
        return params_of(scheduler.optimizer)

    scheduler = OneCycleScheduler(make(make_params(dtype)), 12)
    resumed = OneCycleScheduler(make(copies(train(scheduler, range(5)))), 12)
    resumed.optimizer.load_state_dict(through_file(scheduler.optimizer.state_dict()))
    resumed.load_state_dict(through_file(scheduler.state_dict()))
    duplicate = copy.deepcopy(scheduler)
    expected = train(scheduler, range(5, 12))
    assert_same(train(resumed, range(5, 12)), expected)
    assert_same(train(duplicate, range(5, 12)), expected)


@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "kahan8"])
@pytest.mark.parametrize("wrap", [Lookahead, Scout])
def test_updates_below_one_ulp_keep_their_share(wrap, rounding):
    param = torch.ones(4000, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = wrap(SGD([param], lr=5e-4, rounding=rounding, backend="eager"), 0.5, 6)
    for _ in range(204):
        optimizer.step()
    assert 1 - param.double().mean().item() == pytest.approx(0.5 * 204 * 5e-4, rel=0.03)


def test_modes_reach_a_schedule_free_rule():
    params, twins = make_params(), make_params()
    alone = AdamWScheduleFree(twins, lr=0.1, backend="eager")
    optimizer = Combined(Lookahead(AdamWScheduleFree(params, lr=0.1, backend="eager")))
    for each in (optimizer, alone):
        run(each, range(3))
        each.eval()
    assert_same(params, twins)
    optimizer.train()
    alone.train()
    assert_same(params, twins)
    assert not hasattr(Combined(Lookahead(AdamW(params))), "eval")


def test_grad_scaler_skips_the_wrapper_of_a_fused_base():
    param, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer, seen = Lookahead(SGD([param], lr=1, fused=True, backend="eager"), 0.5, 2), []
    for slope in (1, torch.inf, 2):
        optimizer.zero_grad()
        scaler.scale(-slope * param.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(param.item())
    assert seen == [1, 1, 1.5]


@pytest.mark.parametrize("own_limit", [None, 0.2])
def test_clipping_is_fused_for_generated_members_and_joint_with_the_others(own_limit):
    params, twins = make_params(torch.float64), make_params(torch.float64)
    generated = AdamW(params[:2], lr=0.1, eps=1, max_grad_norm=own_limit)
    combined = Combined(Lookahead(generated, 1.0), torch.optim.SGD(params[2:], lr=0.1), max_grad_norm=0.5)
    apart = [torch.optim.AdamW(twins[:2], lr=0.1, eps=1), torch.optim.SGD(twins[2:], lr=0.1)]
    seen = []
    generated.register_step_pre_hook(lambda *_: seen.append(params[0].grad))
    for step in range(4):
        set_grads(params, step)
        set_grads(twins, step)
        combined.step()
        assert seen[-1] is params[0].grad
        assert_same([param.grad for param in params], [twin.grad for twin in twins])
        torch.testing.assert_close(combined.grad_norm, torch.nn.utils.clip_grad_norm_(twins, 0.5))
        if own_limit:
            torch.nn.utils.clip_grad_norm_(twins[:2], own_limit)
        for member in apart:
            member.step()
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-12)
    assert generated._gradient_factor is None


def test_a_member_that_has_loaded_is_taken_back_when_the_next_refuses():
    def make():
        params = make_params()
        return Combined(AdamW(params[:2], lr=torch.tensor(0.1)), Lookahead(RaLars(params[2:])))

    optimizer, other, undisturbed = make(), make(), make()
    lr = optimizer.param_groups[0]["lr"]
    OneCycleScheduler(other, 10)
    run(other, range(20, 25))
    checkpoint = through_file(other.state_dict())
    del checkpoint["state"][3]["exp_avg"]
    run(optimizer, range(3))
    with pytest.raises(ValueError, match=r"optimizers\[1\] \(Lookahead\).*'exp_avg' of parameter 1"):
        optimizer.load_state_dict(checkpoint)
    run(optimizer, range(3, 8))
    run(undisturbed, range(8))
    assert_same(optimizer.state_dict(), undisturbed.state_dict())
    assert_same(params_of(optimizer), params_of(undisturbed))
    assert optimizer.param_groups[0]["lr"] is lr


@pytest.mark.parametrize("wrap", [Lookahead, Scout])
def test_setting_an_attribute_of_the_base_reaches_it(wrap):
    param = torch.zeros(4, requires_grad=True)
    optimizer = wrap(SGD([param], lr=1.0, max_grad_norm=10.0))
    optimizer.max_grad_norm, param.grad = 0.1, torch.ones(4)
    optimizer.step()
    assert param.norm().item() == pytest.approx(0.1, rel=1e-4)


def test_modes_and_slow_weights_do_not_mix_weights_up():
    params = make_params()
    optimizer = Lookahead(AdamWScheduleFree(params, lr=0.1), sync_period=4)
    run(optimizer, range(6))
    before = copies(params)
    with optimizer.slow_weights():
        optimizer.eval()
    optimizer.train()
    assert_same(params, before)
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"call train\(\) first"):
        optimizer.sync_params()


@pytest.mark.parametrize("wrap", [Lookahead, Scout])
@pytest.mark.parametrize("loads", [False, True])
def test_buffers_that_are_made_in_inference_mode_serve_later_steps(wrap, loads):
    optimizers = [wrap(AdamW(make_params()), sync_period=2) for _ in range(2)]
    for optimizer, is_inference in zip(optimizers, (False, True), strict=True):
        set_grads(params_of(optimizer), 0)
        with torch.inference_mode(is_inference):
            optimizer.step()
            if loads:
                optimizer.load_state_dict(optimizer.state_dict())
        run(optimizer, range(1, 4))
    assert_same(*map(params_of, optimizers))
