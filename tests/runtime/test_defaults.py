"""A rule with its default arguments is the rule that its name says, or asks for what it lacks."""

import copy

import pytest
import torch
from torch.optim import swa_utils

from optdsl import optim
from tests.support.same_bits import assert_same_bits

EAGER = {"backend": "eager"}
LOW_RANK = [("GaLore", {}), ("GaLoreAdafactor", {}), ("APOLLO", {"proj": "svd"})]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def feed(optimizer, gradients):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for gradient in gradients:
        for param in params:
            param.grad = None if gradient is None else gradient.to(param.dtype)
        optimizer.step()
    return params[0]


def test_shampoo_has_roots_from_its_start_step():
    optimizer = optim.Shampoo([torch.zeros(6, 6)], **EAGER)
    state = optimizer.state[feed(optimizer, noise(24, 6, 6))]
    assert torch.equal(state["left_root"], torch.eye(6))
    feed(optimizer, noise(1, 6, 6, seed=1))
    whitened = torch.linalg.matrix_power(state["left_root"], 4) @ state["left_factor"]
    torch.testing.assert_close(whitened, torch.eye(6), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["GaLore", "APOLLO", "GaLoreAdafactor"])
def test_the_default_rank_gives_way_to_the_groups(name):
    def ranks(*keys, **settings):
        groups = ({"params": [torch.zeros(4, 4)], **each} for each in keys)
        return [group["rank"] for group in getattr(optim, name)(groups, **settings).param_groups]

    assert ranks({}, {"rank": None}) == [128, None]
    assert ranks({}, {"rank": 8}) == [None, 8]  # as the authors' examples have it
    assert ranks({}, {"rank": 8}, rank=2) == [2, 8]
    assert ranks({}, rank=None) == [None]


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize(("name", "settings"), [*LOW_RANK, ("SOAP", {"weight_decay": 0.0})])
def test_a_rule_starts_with_its_first_gradient_that_is_not_zero(name, settings, backend):
    def make():
        rank = {} if name == "SOAP" else {"rank": 2}
        return getattr(optim, name)([torch.zeros(8, 8)], **settings, **rank, backend=backend)

    waited, resumed, prompt = make(), make(), make()
    state = waited.state[feed(waited, torch.zeros(2, 8, 8))]
    assert state["step"] == 0 and len(state) > 3  # a distributed checkpoint needs all of its keys
    resumed.load_state_dict(copy.deepcopy(waited.state_dict()))
    expected = feed(prompt, noise(3, 8, 8))
    assert expected.all()
    assert_same_bits([feed(each, noise(3, 8, 8)) for each in (waited, resumed)], [expected] * 2)
    assert getattr(optim, name).functional(**settings).step(0.1, expected, torch.zeros(8, 8))[1] is None


@pytest.mark.parametrize(("name", "settings"), LOW_RANK)
def test_a_refresh_on_a_zero_gradient_keeps_the_directions(name, settings):
    optimizer = getattr(optim, name)([torch.zeros(8, 8)], rank=2, update_proj_gap=2, **settings, **EAGER)
    state = optimizer.state[feed(optimizer, noise(2, 8, 8))]
    before = state["projection"].clone()
    feed(optimizer, torch.zeros(1, 8, 8))
    assert torch.equal(state["projection"], before)


def test_sophia_refuses_to_go_on_without_a_curvature():
    optimizer = optim.SophiaG([torch.zeros(4)], **EAGER)
    before = feed(optimizer, noise(20, 4)).clone()
    with pytest.raises(RuntimeError, match=r"20 steps without a call of optimizer\.update_hessian\(\)"):
        feed(optimizer, noise(1, 4))
    assert torch.equal(feed(optimizer, []), before)

    optimizer.update_hessian()
    resumed = optim.SophiaG([before], **EAGER)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same_bits(feed(resumed, noise(30, 4)), feed(optimizer, noise(30, 4)))


def test_a_call_without_gradients_gives_sophia_no_curvature():
    optimizer = optim.SophiaG([torch.zeros(4)], **EAGER)
    feed(optimizer, noise(20, 4)).grad = None
    optimizer.update_hessian()
    with pytest.raises(RuntimeError, match="while the parameters have gradients"):
        feed(optimizer, noise(1, 4))


def test_a_clipping_norm_that_is_assigned_to_a_group_is_refused_but_not_loaded():
    optimizer, resumed = (optim.SGD([torch.zeros(2)]) for _ in range(2))
    optimizer.param_groups[0]["max_grad_norm"] = 1e-6
    with pytest.raises(ValueError, match="max_grad_norm=1e-06 is in a parameter group"):
        feed(optimizer, noise(1, 2))
    resumed.load_state_dict(optimizer.state_dict())
    assert feed(resumed, noise(1, 2)).all()


def test_a_fallback_keeps_a_rate_of_1_only_if_it_finds_its_own():
    def fallback_rate(**fallback):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        return optim.create_optimizer(model, "muon", lr=2e-5, fallback=fallback).param_groups[-1]["lr"]

    assert (fallback_rate(rule="Prodigy"), fallback_rate(rule="SGDScheduleFree", lr=0.1)) == (1, 0.1)
    with pytest.raises(ValueError, match=r"SGDScheduleFree has a default lr of 1\.0, and the rule's is 2e-05"):
        fallback_rate(rule="SGDScheduleFree")


@pytest.mark.parametrize("name", ["Muon", "SOAP", "Dion"])
def test_three_axes_need_chunks(name):
    cls, gradients = getattr(optim, name), noise(2, 3, 4, 5)
    with pytest.raises(ValueError, match=r'three axes.*chunks="each".*chunks=1'):
        feed(optimizer := cls([torch.zeros(3, 4, 5)], **EAGER), gradients)
    assert not optimizer.state
    with pytest.raises(ValueError, match="three axes"):
        cls.functional().step(0.1, torch.zeros(3, 4, 5), gradients[0])

    filters, matrix = cls([torch.zeros(3, 4, 5)], chunks=1, **EAGER), cls([torch.zeros(3, 20)], **EAGER)
    assert_same_bits(feed(filters, gradients).flatten(1), feed(matrix, gradients.flatten(2)))
    optimizer.load_state_dict(filters.state_dict())
    assert feed(optimizer, gradients).any()  # a run that has begun goes on


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"backend": "eager"}, {"use_triton": False}])
def test_an_option_of_the_whole_optimizer_is_refused_in_a_group(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* is in a parameter group"):
        optim.SGD([{"params": [torch.zeros(2)], **option}])
    assert optim.SGD([{"params": [torch.zeros(2)], **option}], **option).param_groups  # as ZeRO makes them


@pytest.mark.own_seeds
def test_optimizers_draw_noise_of_their_own_and_a_seeded_run_repeats():
    def run():
        torch.manual_seed(0)
        optimizers = [optim.SGLD([torch.zeros(4000)], **EAGER) for _ in range(2)]
        return [feed(optimizer, torch.zeros(2, 4000)) for optimizer in optimizers]

    first, second = run()
    assert abs(torch.cosine_similarity(first, second, 0)) < 0.06
    assert_same_bits(run(), [first, second])


@pytest.mark.own_seeds
def test_a_checkpoint_brings_its_seed():
    optimizer = optim.SGLD([torch.zeros(9)], **EAGER)
    resumed = optim.SGLD([feed(optimizer, torch.zeros(1, 9)).clone()], **EAGER)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same_bits(feed(resumed, torch.zeros(1, 9)), feed(optimizer, torch.zeros(1, 9)))


@pytest.mark.parametrize(
    "make", [optim.Averaged(optim.SGD), optim.SGDScheduleFree, lambda p: optim.Lookahead(optim.SGD(p))]
)
def test_copies_of_weights_that_share_memory_are_refused(make):
    buffer = torch.zeros(4, 6)
    with pytest.raises(ValueError, match="parameter 0 and parameter 1 share memory"):
        feed(make([buffer[:, :3], buffer[:, 2:5]]), noise(1, 4, 3))
    assert not buffer.any()
    feed(make([buffer[:, :3], buffer[:, 3:]]), noise(1, 4, 3))  # they interleave, and have no element in common
    assert buffer.all()


def test_a_switch_of_mode_reaches_autocast():
    layer = torch.nn.Linear(4, 4, bias=False)
    optimizer = optim.Averaged(optim.SGD)(layer.parameters(), lr=1.0, **EAGER)
    feed(optimizer, noise(3, 4, 4))
    with torch.autocast("cpu"):
        layer(torch.eye(4))
        optimizer.eval()
        assert torch.equal(layer(torch.eye(4)), layer.weight.T.bfloat16())


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_the_average_follows_torchs_through_steps_without_a_gradient(backend):
    model = torch.nn.ParameterList([torch.zeros(3), torch.zeros(3)])
    theirs = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    cls, settings = optim.Averaged(optim.SGD), {"lr": 0.5, "average_decay": 0.8}
    optimizer, tensors, states = cls(model.parameters(), backend=backend, **settings), [torch.zeros(3)] * 2, None
    for step in range(12):
        gradients = [noise(3, seed=step), noise(3, seed=step) if step % 5 < 2 else None]
        model[0].grad, model[1].grad = gradients
        optimizer.step()
        theirs.update_parameters(model)
        tensors, states = cls.functional(**settings).step(None, tensors, gradients, states)
    assert [optimizer.state[param]["step"] for param in model] == [12, 6]
    optimizer.eval()
    torch.testing.assert_close(list(model), list(theirs.module))
    torch.testing.assert_close([state["average"] for state in states], list(theirs.module))


def test_a_16_bit_average_catches_up_and_is_not_moved_twice_in_backward():
    frozen, trained = (torch.ones(2048, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    optimizer = optim.Averaged(optim.SGD)([frozen, trained], lr=0.25, average_decay=0.998)
    optim.step_in_backward(optimizer)
    for step in range(300):
        rate = float(step == 1)
        (rate * (trained.sum() + (frozen.sum() if step < 2 else 0))).backward()
        optimizer.step()
    averages = [optimizer.state[param]["average"].double().mean().item() for param in (frozen, trained)]
    assert averages == pytest.approx([0.75 + 0.25 * 0.998**299] * 2, abs=0.004)


def test_it_catches_up_in_the_functional_form_too():
    form = optim.Averaged(optim.SGD).functional(lr=0.25, average_decay=0.998)
    tensors, states, zeros = [torch.ones(2048, dtype=torch.bfloat16)] * 3, None, torch.zeros(2048, dtype=torch.bfloat16)
    for step in range(300):
        early = zeros + (step == 1) if step < 2 else None
        tensors, states = form.step(None, tensors, [zeros, early, early], states)
    first, second = (state["average"].double() for state in states[1:])
    assert [first.mean().item(), second.mean().item()] == pytest.approx([0.75 + 0.25 * 0.998**299] * 2, abs=0.004)
    assert not torch.equal(first, second)
    assert [state["step"] for state in states] == [300, 2, 2]


@pytest.mark.parametrize("is_combined", [False, True])
def test_a_fault_in_an_idle_parameter_is_refused_before_the_others_move(is_combined):
    params = [torch.ones(4) for _ in range(3)]
    averaged = optim.Averaged(optim.SGD)(params[1:], lr=0.5)
    optimizer = optim.Combined(optim.SGD(params[:1], lr=0.5), averaged) if is_combined else averaged
    for param in params:
        param.grad = torch.ones(4)
    optimizer.step()
    params[2].grad, params[2].data, before = None, torch.ones(6), copy.deepcopy(params[:2])
    with pytest.raises(ValueError, match="'average' of parameter 1 of"):
        optimizer.step()
    assert_same_bits(params[:2], before)
    params[2].data = torch.ones(4)
    optimizer.step()
    assert params[1].tolist() == [0] * 4
