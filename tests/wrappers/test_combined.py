"""Combined: several optimizers as one."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.optim import LBFGS, SGD, Adagrad, AdamW, lr_scheduler

from optdsl.optim.combined import Combined
from optdsl.optim.wrapper import Lookahead
from tests.wrappers.helpers import assert_same, make_params, params_of, run, set_grads, through_file


def members(params):
    return [SGD(params[:2], lr=0.1, momentum=0.9), AdamW([{"params": params[2:3]}, {"params": params[3:]}], lr=0.01)]


@pytest.mark.parametrize("limit", [None, 0.5, 1000, float("inf")])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_equals_clipping_and_stepping_each_member(limit, dtype):
    params, twins = make_params(dtype), make_params(dtype)
    combined, apart = Combined(*members(params), max_grad_norm=limit), members(twins)
    for step in range(4):
        for own in (params, twins):
            set_grads(own, step)
            own[1].grad = None
        grads = [param.grad for param in params]
        values = copy.deepcopy(grads)
        combined.step()
        norm = None if limit is None else torch.nn.utils.clip_grad_norm_(twins, limit)
        for member in apart:
            member.step()
        torch.testing.assert_close(combined.grad_norm, norm)
        assert all(param.grad is grad for param, grad in zip(params, grads, strict=True))
        assert_same(grads, values)
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-14)


def test_the_norm_covers_sparse_and_16_bit_gradients():
    table, half = torch.nn.Embedding(5, 1, sparse=True), torch.zeros(10000, dtype=torch.float16, requires_grad=True)
    combined = Combined(torch.optim.SparseAdam(table.parameters()), SGD([half], lr=1), max_grad_norm=100)
    combined.step()
    assert combined.grad_norm == 0
    (37500 * table(torch.tensor([1, 1]))).sum().backward()
    half.grad = torch.full_like(half, 1000)
    combined.step()
    assert combined.grad_norm.item() == pytest.approx(125000)
    assert half[0].item() == pytest.approx(-0.8, abs=1e-3)


def test_gradients_come_back_when_a_member_raises():
    params = make_params()
    combined = Combined(torch.optim.SparseAdam(params), max_grad_norm=0.1)
    set_grads(params, 0)
    grads = [param.grad for param in params]
    with pytest.raises(RuntimeError, match="dense"):
        combined.step()
    assert all(param.grad is grad for param, grad in zip(params, grads, strict=True))


def test_the_closure_runs_once_and_before_clipping():
    params, calls = make_params(), []
    combined = Combined(*members(params), max_grad_norm=1)

    def closure():
        calls.append(torch.is_grad_enabled())
        (2 * params[2]).backward()
        return "loss"

    with torch.no_grad():
        assert combined.step(closure) == "loss"
    assert calls == [True]
    assert combined.grad_norm == 2
    combined.zero_grad()
    assert params[2].grad is None


def test_groups_and_state_are_the_members_own_also_after_a_load():
    params = make_params()
    combined = Combined(*members(params))
    sgd, adamw = combined.optimizers
    assert params[3] not in combined.state
    assert combined.state.get(params[3]) is None
    assert not combined.state
    run(combined, range(2))
    combined.load_state_dict(combined.state_dict())
    assert list(map(id, combined.param_groups)) == list(map(id, sgd.param_groups + adamw.param_groups))
    assert len(combined.state) == 4
    assert combined.state[params[3]] is adamw.state[params[3]]
    entry = combined.state.pop(params[3])
    assert params[3] not in adamw.state
    combined.state[params[3]] = entry
    assert adamw.state[params[3]] is entry
    combined.param_groups = [group | {"lr": 3} for group in combined.param_groups]
    assert adamw.param_groups[1]["lr"] == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=3),
    ],
)
def test_one_scheduler_equals_one_for_each_member(schedule):
    params, twins = make_params(), make_params()
    for own, optimizers in ((params, [Combined(*members(params))]), (twins, members(twins))):
        schedulers = list(map(schedule, optimizers))
        for step in range(6):
            set_grads(own, step)
            for each in optimizers + schedulers:
                each.step()
    assert_same(params, twins)


def test_defaults_are_those_that_all_members_have():
    a, b, *_ = make_params()
    assert "betas" in Combined(AdamW([a]), torch.optim.Adamax([b])).defaults
    assert not {"betas", "momentum"} & Combined(AdamW([a]), Adagrad([b])).defaults.keys()


def test_a_parameter_belongs_to_one_member():
    params, extra = make_params(), torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"'w' is in both optimizers\[0\] \(SGD\) and optimizers\[1\] \(AdamW\)"):
        Combined(SGD(params), AdamW([("w", params[0])]))
    combined = Combined(*members(params))
    with pytest.raises(ValueError, match=r"of shape \(4, 3\) is in both"):
        combined.add_param_group({"params": params[0]})
    combined.add_param_group({"params": extra})
    assert [len(member.param_groups) for member in combined.optimizers] == [1, 3]
    combined.optimizers[0].add_param_group({"params": extra})
    with pytest.raises(ValueError, match="is in both"):
        run(combined, [0])
    assert_same(params, make_params())


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="optimizers is empty"):
        Combined()
    with pytest.raises(TypeError, match=r"optimizers\[1\] .* not the class AdamW"):
        Combined(SGD(make_params()), AdamW)
    with pytest.raises(ValueError, match=r"optimizers\[0\] .* closure"):
        Combined(Lookahead(LBFGS(make_params())))
    for limit in (0, -1, float("nan"), "1"):
        with pytest.raises(ValueError, match="max_grad_norm"):
            Combined(SGD(make_params()), max_grad_norm=limit)


class Unusual(SGD):
    """It has modes, and saves outside torch's layout."""

    mode = "train"

    def train(self):
        self.mode = "train"

    def eval(self):
        self.mode = "eval"

    def state_dict(self):
        return super().state_dict() | {"mode": self.mode}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.mode = state_dict["mode"]


def test_modes_and_unusual_checkpoints_pass_through():
    params = make_params()
    assert not hasattr(Combined(*members(params)), "eval")
    combined, resumed = (Combined(AdamW(params[:2]), Unusual(params[2:])) for _ in range(2))
    combined.optimizers[1].state["total"] = 5
    combined.eval()
    resumed.load_state_dict(through_file(combined.state_dict()))
    assert (resumed.optimizers[1].mode, resumed.state["total"]) == ("eval", 5)
    resumed.train()
    assert resumed.optimizers[1].mode == "train"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_goes_on_alone(duplicate):
    combined = Combined(*members(make_params()), max_grad_norm=1)
    run(combined, range(2))
    other = duplicate(combined)
    run(other, range(2, 4))
    run(combined, range(2, 4))
    assert_same(params_of(other), params_of(combined))
    assert repr(other).startswith("Combined (\n    max_grad_norm=1.0\n    SGD (")


def test_members_are_freed_without_the_garbage_collector():
    combined = Combined(*members(make_params()), max_grad_norm=1)
    gc.disable()
    try:
        run(combined, range(2))
        combined.load_state_dict(combined.state_dict())
        watched = list(map(weakref.ref, combined.optimizers))
        del combined
        assert not any(ref() is not None for ref in watched)
    finally:
        gc.enable()


@pytest.mark.parametrize("limit", [None, 1])
def test_a_compiled_step_gives_the_same_weights(limit):
    params, twins = make_params(), make_params()
    combined, twin = (Combined(SGD(own[:2], 0.1), SGD(own[2:], 0.2), max_grad_norm=limit) for own in (params, twins))
    step = torch.compile(combined.step, backend="eager")
    for number in range(3):
        set_grads(params, number)
        step()
    run(twin, range(3))
    assert_same(params, twins)


def test_graph_capture_is_refused(monkeypatch):
    combined = Combined(*members(make_params()))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        combined.step()
