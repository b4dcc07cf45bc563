"""Small problems, and a Lookahead and a Scout written straight from their definitions."""

import io
import json
from pathlib import Path

import torch

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
SHAPES = [(4, 3), (5,), (), (2, 3)]


def golden(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


def make_params(dtype=torch.float32, shapes=SHAPES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(params, step):
    generator = torch.Generator().manual_seed(1000 + step)
    for param in params:
        grad = torch.randn(param.shape, generator=generator, dtype=param.dtype)
        param.grad = grad if param.requires_grad else None


def run(optimizer, steps, params=None):
    """Take the steps with these numbers. A step's gradients depend only on its number."""
    for step in steps:
        set_grads(params_of(optimizer) if params is None else params, step)
        optimizer.step()


def copies(params):
    return [param.detach().clone().requires_grad_(param.requires_grad) for param in params]


def through_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same(actual, expected):
    """Bit for bit, through dicts and lists."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == expected


def coherence(histories):
    """Scout's coherence in float64, from each parameter's list of weights. None if no update varied."""
    means = []
    for history in histories:
        stack = torch.stack(history)
        updates = (torch.view_as_real(stack) if stack.is_complex() else stack).double().diff(dim=0)
        varied = updates.amax(0) > updates.amin(0)
        if varied.any():
            means.append((updates.std(0) / (updates - updates.mean(0)).abs().amax(0))[varied].mean().item())
    return sum(means) / len(means) if means else None


class Reference:
    def __init__(self, base, sync_rate, sync_period, scout):
        self.base, self.sync_rate, self.sync_period, self.scout = base, sync_rate, sync_period, scout
        self.param_groups = base.param_groups
        self.histories = [[param.detach().clone()] for param in params_of(base)]

    @torch.no_grad()
    def step(self, *closure):
        self.base.step(*closure)
        for history, param in zip(self.histories, params_of(self), strict=True):
            history.append(param.clone())
        if len(self.histories[0]) > self.sync_period:
            measured = coherence(self.histories) if self.scout else None
            rate = self.sync_rate if measured is None else max(1 - measured, self.sync_rate)
            for history, param in zip(self.histories, params_of(self), strict=True):
                param.copy_(history[0] + rate * (param - history[0]))
                history[:] = [param.clone()]
