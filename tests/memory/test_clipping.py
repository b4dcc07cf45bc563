"""`max_grad_norm` against `clip_grad_norm_` followed by a step."""

import pytest
import torch

from optdsl.optim import SGD, Adafactor, AdamW, Lamb, Prodigy

SHAPES = [(130, 140), (7,), (), (0, 3)]


def make(rule, dtype=torch.float64, **options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in SHAPES]
    return params, rule([{"params": params[:1]}, {"params": params[1:], "maximize": True}], **options)


def give_gradients(params, step, scale=1.0):
    generator = torch.Generator().manual_seed(step)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param.dtype) * scale


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("rule", [SGD, Lamb, Adafactor, Prodigy])
def test_equals_clipping_first(rule, backend):
    (params, optimizer), (expected, plain) = make(rule, max_grad_norm=2.0, backend=backend), make(rule, backend=backend)
    for step, scale in enumerate([1.0, 1e-3, 5.0]):
        give_gradients(params, step, scale)
        give_gradients(expected, step, scale)
        gradients = [param.grad.clone() for param in params]
        norm = torch.nn.utils.clip_grad_norm_(expected, 2.0)
        optimizer.step()
        plain.step()
        assert optimizer.backends_used == {backend}
        torch.testing.assert_close(optimizer.grad_norm, norm, rtol=1e-12, atol=0)
        torch.testing.assert_close(params, expected, rtol=1e-11, atol=1e-13)
        torch.testing.assert_close([param.grad for param in params], gradients, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_clips_after_unscaling(backend):
    params, optimizer = make(SGD, torch.float32, lr=1.0, max_grad_norm=2.0, fused=True, backend=backend)
    expected, plain = make(torch.optim.SGD, torch.float32, lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale(torch.ones(()))
    give_gradients(params, 0, 1024.0)
    give_gradients(expected, 0)
    norm = torch.nn.utils.clip_grad_norm_(expected, 2.0)
    scaler.step(optimizer)
    plain.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_the_norm_of_fp16_gradients_does_not_overflow(backend):
    params, optimizer = make(AdamW, torch.float16, max_grad_norm=1.0, backend=backend)
    give_gradients(params, 0, 5000.0)
    optimizer.step()
    exact = torch.cat([param.grad.double().flatten() for param in params]).norm()
    torch.testing.assert_close(optimizer.grad_norm, exact, rtol=1e-6, atol=0)
