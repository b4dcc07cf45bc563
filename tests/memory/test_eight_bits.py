"""8-bit state: its size, its accuracy, and what must never happen to it."""

import re

import pytest
import torch

from optdsl import lang
from optdsl.lang import Scalar, finfo
from optdsl.optim import SGD, Adamax, AdamW, Lion, RMSprop

BACKENDS = ["eager", "c"]
SHAPE = (16, 600)  # each row ends in a short block


def start(rule, backend, dtype=torch.float32, **settings):
    param = torch.zeros(SHAPE, dtype=dtype, requires_grad=True)
    return param, rule([param], state_dtype=torch.int8, backend=backend, **settings)


def decoded(optimizer, name):
    """By way of a checkpoint, which the receiver converts to its own format."""
    param = torch.zeros(SHAPE, requires_grad=True)
    receiver = type(optimizer)([param])
    receiver.load_state_dict(optimizer.state_dict())
    return receiver.state[param][name]


@pytest.mark.parametrize(("rule", "most"), [(AdamW, 6.3), (Lion, 5.2)])
def test_bytes_per_parameter(rule, most):
    model = torch.nn.TransformerEncoderLayer(256, 4, 1024, dtype=torch.bfloat16)
    optimizer = rule(model.parameters(), rounding="stochastic", state_dtype=torch.int8, backend="eager")
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    held = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
    measured = sum(t.untyped_storage().nbytes() for t in held) / sum(p.numel() for p in model.parameters())
    assert measured <= most
    assert float(re.findall(r"([\d.]+) bytes per parameter", optimizer.explain())[-1]) == pytest.approx(
        measured, abs=0.01
    )


def test_vectors_and_tiny_tensors_stay_in_float():
    params = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(9000,), (30, 30), SHAPE]]
    optimizer = AdamW(params, state_dtype=torch.int8, backend="eager")
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert [optimizer.state[param]["exp_avg"].dtype for param in params[:2]] == [torch.float32] * 2
    assert {key: (value.dtype, tuple(value.shape)) for key, value in optimizer.state[params[2]].items()} == {
        "step": (torch.float64, ()),
        "exp_avg_int8": (torch.int8, SHAPE),
        "exp_avg_scales": (torch.float32, (16, 3)),
        "exp_avg_sq_wide8": (torch.uint8, SHAPE),
        "exp_avg_sq_scales": (torch.float32, (16, 3)),
    }


@pytest.mark.parametrize("rule", [AdamW, Adamax])
def test_c_and_eager_store_the_same_codes(rule):
    states = []
    for backend in BACKENDS:
        generator = torch.Generator().manual_seed(0)
        param, optimizer = start(rule, backend, lr=0.0)
        for _ in range(4):
            sizes = 10 ** (6 * torch.randn(16, 1, generator=generator) + 2 * torch.randn(SHAPE, generator=generator))
            param.grad = sizes * torch.randn(SHAPE, generator=generator)
            param.grad[0], param.grad[1, 3], param.grad[2, 300], param.grad[3, 0] = 0.0, torch.nan, torch.inf, 3e38
            optimizer.step()
        assert optimizer.backends_used == {backend}
        states.append(optimizer.state[param])
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)


def test_values_come_back_within_one_code():
    param, optimizer = start(SGD, "c", momentum=0.9)
    param.grad = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    optimizer.step()
    error = decoded(optimizer, "momentum_buffer") - param.grad
    assert (error.abs() <= param.grad.abs() / 8 + 2e-5).all()
    assert abs((error * param.grad.sign()).mean()) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_moment_never_vanishes_under_a_live_first_moment(backend):
    param, optimizer = start(AdamW, backend, lr=1.0, eps=1e-30, weight_decay=0.0)
    for _ in range(20):
        before = param.detach().clone()
        param.grad = torch.logspace(3, -9, SHAPE[0] * SHAPE[1]).view(SHAPE[::-1]).T.contiguous()
        param.grad[:, ::100] = 1e3
        optimizer.step()
        assert (decoded(optimizer, "exp_avg_sq") > 0).all()
        assert (param - before).abs().max() < 3  # an exact step is 1


def test_a_slow_average_neither_stalls_nor_fails_to_decay():
    param, optimizer = start(AdamW, "c", lr=0.0, betas=(0.999, 0.999))
    param.grad = torch.ones(SHAPE)
    param.grad[:, ::200] = 300.0  # the others' increments are far below the block's smallest code
    for expected, gradient in [(1 - 0.999**2000, param.grad), ((1 - 0.999**2000) * 0.999**2000, torch.zeros(SHAPE))]:
        param.grad = gradient
        for _ in range(2000):
            optimizer.step()
        for name in ("exp_avg", "exp_avg_sq"):
            assert decoded(optimizer, name)[:, 1:200].mean().item() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("outlier", [1e18, 3e38, torch.inf, torch.nan])
def test_one_bad_gradient_harms_no_other_block(backend, outlier):
    ends = []
    for value in (0.5, outlier):
        param, optimizer = start(AdamW, backend)
        generator = torch.Generator().manual_seed(0)
        for step in range(4):
            param.grad = torch.randn(SHAPE, generator=generator)
            param.grad[5, 300] = value if step == 1 else 0.5
            optimizer.step()
        param.data[5, 256:512] = 0
        ends.append(param.detach())
    assert torch.equal(*ends)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_variance_that_is_lost_in_rounding_makes_no_huge_step(backend):
    generator = torch.Generator().manual_seed(0)
    param, optimizer = start(RMSprop, backend, lr=1e-3, centered=True)
    for _ in range(300):
        before, param.grad = param.detach().clone(), 1 + 0.1 * torch.randn(SHAPE, generator=generator)
        optimizer.step()
        assert (param - before).abs().max() < 0.02  # float32's largest is 0.013


@lang.rule
def Spacings(p, g, signed, positive, of_signed: Scalar, of_positive: Scalar, of_p: Scalar):  # noqa: N802
    of_signed = finfo(signed).eps  # noqa: F841
    signed += g
    positive += abs(g)
    of_positive, of_p = finfo(positive.dtype).eps, finfo(p).eps  # noqa: F841


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("state_dtype", "powers"), [(torch.int8, [-3, -4, -23]), (torch.bfloat16, [-7, -7, -23])])
def test_a_rule_can_ask_how_finely_its_state_is_stored(backend, state_dtype, powers):
    param = torch.zeros(SHAPE)
    param.grad = torch.ones(SHAPE)
    optimizer = Spacings([param], state_dtype=state_dtype, backend=backend)
    optimizer.step()
    assert [optimizer.state[param][key].log2().item() for key in ("of_signed", "of_positive", "of_p")] == powers
