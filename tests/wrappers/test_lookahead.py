"""What Lookahead and Scout have in common: results, the optimizer interface and bad input."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.optim import LBFGS, SGD, AdamW

from optdsl.optim.wrapper import Lookahead, Scout
from optdsl.runtime.eager import batches
from tests.wrappers.helpers import Reference, assert_same, copies, golden, make_params, params_of, run, set_grads

pytestmark = pytest.mark.parametrize("wrap", [Lookahead, Scout])


@pytest.mark.parametrize("number", range(3))
def test_matches_holocron(wrap, number):
    inputs, case = golden("inputs"), golden(wrap.__name__)["cases"][number]

    def tensors(rows):
        return [
            None if row is None else torch.tensor(row, dtype=torch.float64).view(shape)
            for row, shape in zip(rows, inputs["shapes"], strict=True)
        ]

    params = [tensor.requires_grad_() for tensor in tensors(inputs["params"])]
    optimizer = wrap(SGD(params, **case["base"]), **case["kwargs"])
    seen = {}
    for step, grads in enumerate(inputs["grads"], 1):
        for param, grad in zip(params, tensors(grads), strict=True):
            param.grad = grad
        optimizer.step()
        seen[str(step)] = copies(params)
    for step, expected in case["after"].items():
        torch.testing.assert_close(seen[step], tensors(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize("period", [1, 2, 3, 7])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_follows_the_definition_in_every_layout(wrap, period, dtype, monkeypatch):
    monkeypatch.setattr(batches, "BATCH", 16)
    plain, transposed, gapped, image, *others = make_params(dtype, [(7, 9), (6, 8), (9, 10), (2, 3, 4, 2), (), (0, 3)])
    laid_out = [plain, transposed.T, gapped[:, ::2], image.contiguous(memory_format=torch.channels_last), *others]
    params = [param.detach().requires_grad_() for param in laid_out]
    twins = copies(params)
    run(wrap(SGD(params, lr=0.1, momentum=0.5), 0.1, period), range(15))
    run(Reference(SGD(twins, lr=0.1, momentum=0.5), 0.1, period, wrap is Scout), range(15))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-12)


@pytest.mark.parametrize("inner", [Lookahead, Scout])
def test_wrappers_nest(wrap, inner):
    params, twins = make_params(torch.float64), make_params(torch.float64)
    run(wrap(inner(AdamW(params), 0.1, 3), 0.2, 5), range(17))
    run(Reference(Reference(AdamW(twins), 0.1, 3, inner is Scout), 0.2, 5, wrap is Scout), range(17))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-12)


def test_lbfgs_gets_the_closure(wrap):
    def solve(make):
        x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
        optimizer = make(LBFGS([x], lr=0.5, max_iter=3))

        def closure():
            x.grad = None
            loss = (1 - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2
            loss.backward()
            return loss

        return x, [optimizer.step(closure) for _ in range(7)]

    x, losses = solve(lambda base: wrap(base, 0.3, 3))
    torch.testing.assert_close(x, solve(lambda base: Reference(base, 0.3, 3, wrap is Scout))[0])
    assert losses[-1] < losses[0]


def test_starts_from_weights_loaded_before_the_first_step(wrap):
    params, loaded = make_params(), make_params(seed=1)
    optimizer = wrap(SGD(params, lr=0.1))
    optimizer.sync_params()
    optimizer.load_state_dict(optimizer.state_dict())
    params[0].grad = torch.ones(4, 3).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        (refused := wrap(AdamW(params))).step()
    with torch.no_grad():
        torch._foreach_copy_(params, loaded)
    for each in (optimizer, refused):
        run(each, range(2))
        each.sync_params()
        assert_same(params, loaded)


def test_sync_params_moves_at_the_given_rate_and_keeps_the_cadence(wrap):
    param = torch.zeros(2, requires_grad=True)
    param.grad = -torch.ones(2)
    optimizer = wrap(SGD([param], lr=1), 0.5, 4)
    optimizer.step()
    optimizer.step()
    optimizer.sync_params(0.25)
    assert param.tolist() == [0.5, 0.5]
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [1.5, 1.5]
    param.data.fill_(torch.nan)
    optimizer.sync_params()
    assert param.tolist() == [1.5, 1.5]


def test_slow_weights_are_shown_and_taken_back(wrap):
    params, twins = make_params(), make_params()
    optimizer = wrap(AdamW(params), 0.1, 3)
    run(optimizer, range(3))
    slow = copies(params)
    run(optimizer, range(3, 5))
    fast, checkpoint = copies(params), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ZeroDivisionError), optimizer.slow_weights():
        with optimizer.slow_weights():
            assert_same(params, slow)
        assert_same(params, slow)
        assert_same(optimizer.state_dict(), checkpoint)
        for method in (optimizer.step, optimizer.sync_params, lambda: optimizer.load_state_dict(checkpoint)):
            with pytest.raises(RuntimeError, match="inside slow_weights"):
                method()
        params[0].data.zero_()
        raise ZeroDivisionError
    assert_same(params, fast)
    run(optimizer, range(5, 8))
    run(wrap(AdamW(twins), 0.1, 3), range(8))
    assert_same(params, twins)


def test_parameters_may_join_and_freeze_in_the_middle_of_a_period(wrap):
    params, twins = make_params(torch.float64), make_params(torch.float64)
    optimizer = wrap(SGD(params[:3], lr=0.1), 0.1, 5)
    reference = Reference(SGD(twins, lr=0.1), 0.1, 5, wrap is Scout)
    for step in range(16):
        if step == 2:
            optimizer.add_param_group({"params": params[3:]})
        for each, own in ((optimizer, params), (reference, twins)):
            own[0].requires_grad_(step >= 1)
            own[1].requires_grad_(not 3 <= step < 13)
            own[3].requires_grad_(step >= 2)
            run(each, [step], own)
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-12)


def test_follows_a_model_that_is_cast_or_pruned(wrap):
    params = make_params()
    start = copies(params)
    optimizer = wrap(SGD(params, lr=0.1))
    run(optimizer, range(2))
    params[0].data = params[0].data.double()
    params[1].data = torch.ones(2)
    run(optimizer, range(2))
    optimizer.sync_params()
    assert_same(params, [start[0].double(), torch.ones(2), *start[2:]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("period", [2, 40])
def test_memory_is_a_fixed_number_of_copies_of_what_is_trained(wrap, dtype, period):
    trained, frozen = make_params(dtype, [(64,), (64,)])
    optimizer = wrap(SGD([trained, frozen.requires_grad_(False)], lr=0.1), sync_period=period)
    run(optimizer, range(period + period // 2))
    buffers = (buffer for own in optimizer._buffers.values() for buffer in own.values() if buffer.ndim)
    held = sum(buffer.untyped_storage().nbytes() for buffer in buffers)
    assert held == trained.nbytes * (5 if wrap is Scout else 1)


def test_never_reads_a_value_from_the_device(wrap):
    # The meta device has no values, so whatever would wait for a GPU raises.
    params = [torch.empty(3, 4, device="meta", dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    for param in params:
        param.requires_grad_().grad = torch.empty_like(param)
    optimizer = wrap(SGD(params, lr=0.1), 0.1, 3)
    for _ in range(3):
        optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["wrapper_steps_since_sync"] == 0


def test_groups_defaults_and_state_are_the_bases_own(wrap):
    base = AdamW(make_params())
    optimizer = wrap(base)
    run(optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.param_groups is base.param_groups
    assert optimizer.defaults is base.defaults
    assert optimizer.state is base.state
    assert all(entry.keys() == {"step", "exp_avg", "exp_avg_sq"} for entry in base.state.values())
    assert base.param_groups[0].keys() == {"params", *base.defaults}
    optimizer.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in params_of(base))
    optimizer.zero_grad()
    assert all(param.grad is None for param in params_of(base))


@pytest.mark.filterwarnings("error")
def test_a_scheduler_and_a_grad_scaler_act_on_the_real_parameters(wrap):
    param = torch.zeros(1, requires_grad=True)
    optimizer = wrap(SGD([param], lr=1, fused=True), 0.5, 2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scaler = torch.amp.GradScaler("cpu")
    assert not hasattr(optimizer, "_step_supports_amp_scaling")
    seen = []
    for slope in (1, torch.inf, 0.25):
        optimizer.zero_grad()
        scaler.scale(-slope * param.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        seen.append(param.item())
    assert seen[:2] == [1, 1]
    assert seen[2] == (1 + 0.25 * 0.25) / 2


def test_hooks_run_on_the_wrapper_and_on_the_base(wrap):
    optimizer, calls = wrap(SGD(make_params(), lr=0.1)), []
    moments = [f"{name}_{moment}" for name in ("step", "state_dict", "load_state_dict") for moment in ("pre", "post")]
    for each in (optimizer, optimizer.base_optimizer):
        for moment in moments:
            getattr(each, f"register_{moment}_hook")(lambda owner, *_, moment=moment: calls.append((owner, moment)))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"boxed": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["boxed"])
    optimizer.step()
    optimizer.load_state_dict(state_dict=optimizer.state_dict())
    for each in (optimizer, optimizer.base_optimizer):
        assert [moment for owner, moment in calls if owner is each] == moments


def test_train_and_eval_exist_only_if_the_base_has_them(wrap):
    class WithModes(SGD):
        def train(self):
            self.mode = "train"

        def eval(self):
            self.mode = "eval"

    assert not hasattr(wrap(SGD(make_params())), "train")
    base = WithModes(make_params())
    for mode in ("eval", "train"):
        getattr(wrap(Lookahead(base)), mode)()
        assert base.mode == mode


def test_repr_shows_the_settings_and_the_base(wrap):
    text = repr(wrap(SGD(make_params(), lr=0.125), 0.25, 3))
    assert text.startswith(f"{wrap.__name__} (\n    sync_rate=0.25, sync_period=3\n    base_optimizer=SGD (")
    assert "lr: 0.125" in text


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_goes_on_alone(wrap, duplicate):
    optimizer = wrap(AdamW(make_params()), 0.1, 4)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: None)
    run(optimizer, range(3))
    other = duplicate(optimizer)
    run(other, range(3, 9))
    run(optimizer, range(3, 9))
    assert params_of(other)[0] is not params_of(optimizer)[0]
    assert_same(params_of(other), params_of(optimizer))


def test_state_is_freed_without_the_garbage_collector(wrap):
    optimizer = wrap(AdamW(make_params()), sync_period=2)
    gc.disable()
    try:
        run(optimizer, range(3))
        optimizer.load_state_dict(optimizer.state_dict())
        watched = [weakref.ref(optimizer), *map(weakref.ref, optimizer.state_dict()["state"][0].values())]
        del optimizer
        assert not any(ref() is not None for ref in watched)
    finally:
        gc.enable()


def test_a_compiled_step_gives_the_same_weights(wrap):
    params, twins = make_params(), make_params()
    step = torch.compile(wrap(SGD(params, lr=0.1), 0.1, 3).step, backend="eager")
    for number in range(7):
        set_grads(params, number)
        step()
    run(wrap(SGD(twins, lr=0.1), 0.1, 3), range(7))
    assert_same(params, twins)


def test_graph_capture_is_refused_before_the_base_steps(wrap, monkeypatch):
    params = make_params()
    optimizer = wrap(SGD(params, lr=0.1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        run(optimizer, [0])
    assert_same(params, make_params())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_period_does_not_wait_for_the_gpu(wrap):
    param = torch.randn(100, device="cuda", requires_grad=True)
    optimizer = wrap(SGD([param], lr=0.1), 0.1, 3)
    param.grad = torch.randn_like(param)
    for _ in range(6):  # each kernel's first launch waits for its self-check
        optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert param.isfinite().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("sync_rate", value) for value in (-0.1, 1.1, float("nan"), "0.5", None)]
    + [("sync_period", value) for value in (0, -1, 2.5, "6", True)],
)
def test_a_bad_setting_is_named(wrap, name, value):
    base = SGD(make_params())
    with pytest.raises(ValueError, match=name):
        wrap(base, **{name: value})
    with pytest.raises(ValueError, match=name):
        setattr(wrap(base), name, value)


def test_other_arguments(wrap):
    with pytest.raises(TypeError, match=r"base_optimizer .* not the class SGD"):
        wrap(SGD)
    with pytest.raises(TypeError, match=r"base_optimizer .* not list"):
        wrap(make_params())
    optimizer = wrap(SGD(make_params()), np.float32(0.25), np.int64(3))
    assert (type(optimizer.sync_rate), type(optimizer.sync_period)) == (float, int)
    with pytest.raises(ValueError, match="sync_rate"):
        optimizer.sync_params(2)
