"""With no `rounding` given, 16-bit weights take steps of float32's size."""

import pytest
import torch

from optdsl import optim
from tests.support.same_bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*unsuitable storage")
NARROW = [torch.bfloat16, torch.float16]


def descend(optimizer, param, steps):
    for _ in range(steps):
        param.grad = torch.ones_like(param)
        optimizer.step()
    return param.detach().double().mean().item()


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("dtype", NARROW)
def test_updates_below_the_spacing_add_up(dtype, backend):
    param = torch.full((4096,), 3.0, dtype=dtype)
    optimizer = optim.AdamW([param], lr=4e-4, weight_decay=0.0, backend=backend)
    assert 3 - descend(optimizer, param, 400) == pytest.approx(0.16, rel=0.04)
    assert optimizer.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_nearest_stays_for_those_who_ask():
    param = torch.full((64,), 3.0, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="lose every update"):
        assert descend(optim.SGD([param], lr=1e-3, rounding="nearest"), param, 50) == 3


def test_a_slow_average_in_bfloat16_does_not_stall():
    param = torch.zeros(1024)
    optimizer = optim.AdamW([param], state_dtype="bfloat16")
    descend(optimizer, param, 1500)
    assert optimizer.state[param]["exp_avg_sq"].double().mean().item() == pytest.approx(1 - 0.999**1500, rel=0.02)


@pytest.mark.parametrize(
    ("name", "settings", "wide"),
    [
        ("AdamW", {}, set()),
        ("AdamW", {"amsgrad": True}, {"exp_avg_sq", "max_exp_avg_sq"}),
        ("RMSprop", {}, set()),
        ("RMSprop", {"centered": True}, {"square_avg"}),
    ],
)
def test_state_that_noise_would_harm_is_float32(name, settings, wide):
    param = torch.ones(8, dtype=torch.bfloat16)
    optimizer = getattr(optim, name)([param], **settings, backend="eager")
    descend(optimizer, param, 2)
    optimizer.load_state_dict(optimizer.state_dict())
    assert {key for key, value in optimizer.state[param].items() if value.dtype is torch.float32} == wide


def test_a_rule_that_would_need_a_remainder_asks_for_one():
    param = torch.ones(8, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match='pass rounding="kahan"'):
        descend(optimizer := optim.Prodigy([param], backend="eager"), param, 1)
    assert not optimizer.state and torch.equal(param, torch.ones_like(param))


@pytest.mark.parametrize("base", [optim.SGD, torch.optim.SGD])
def test_sams_perturbation_is_right_on_average(base):
    param = torch.ones(10_000, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optim.SAM(base([param], lr=0.1), rho=0.05).first_step()
    assert param.double().mean().item() - 1 == pytest.approx(0.05 / 100, rel=0.15)


@pytest.mark.parametrize("base", [optim.SGD, torch.optim.SGD])
def test_lookahead_keeps_its_share_of_the_smallest_move(base):
    param = torch.full((10_000,), 1.5, dtype=torch.bfloat16)
    optimizer = optim.Lookahead(base([param], lr=2**-7), sync_rate=0.25, sync_period=1)
    assert 1.5 - descend(optimizer, param, 1) == pytest.approx(0.25 * 2**-7, rel=0.1)


@pytest.mark.parametrize("dtype", NARROW)
def test_the_functional_form_gives_the_classs_bits_and_a_gradient(dtype):
    param = torch.full((512,), 3.0, dtype=dtype)
    lr, tensor, state = torch.tensor(2.0**-12, requires_grad=True), param.clone(), None
    for _ in range(5):
        tensor, state = optim.SGD.functional().step(lr, tensor, torch.ones_like(tensor), state)
    assert descend(optim.SGD([param], lr=2.0**-12), param, 5) < 3
    assert_same_bits(tensor.detach(), param)
    assert torch.autograd.grad(tensor.float().sum(), lr)[0].item() == -5 * 512


def test_the_functional_form_keeps_no_remainders():
    with pytest.raises(ValueError, match="keeps no remainders"):
        optim.SGD.functional(rounding="kahan")
