"""Parameters whose gradients come and go, as those of experts and dropped layers do."""

import copy
import random
from unittest import mock

import pytest
import torch

from optdsl import optim
from optdsl.runtime.step import stepper
from tests.support.same_bits import assert_same_bits

SHAPES = [(5, 7), (33,), (2, 9), (4,), (6, 3), (3, 3)]


def make(name, backend, values):
    params = [value.detach().clone().requires_grad_() for value in values]
    return params, getattr(optim, name)(params, backend=backend, max_grad_norm=2.0)


# Rprop asks whether its state is new, Prodigy sums over the model, and Adafactor has a bucket for each rank.
@pytest.mark.parametrize("name", ["Rprop", "Prodigy", "Adafactor"])
@pytest.mark.parametrize("backend", ["c", "eager"])
def test_each_step_is_that_of_an_optimizer_resumed_just_before(name, backend):
    torch.manual_seed(0)
    chance = random.Random(0)
    params, optimizer = make(name, backend, [torch.randn(shape) for shape in SHAPES])
    for step in range(24):
        twins, resumed = make(name, backend, params)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        share = 1 if step % 8 == 7 else 0 if step == 10 else 0.4
        for param, twin in zip(params, twins, strict=True):
            param.grad = twin.grad = torch.randn_like(param) if chance.random() < share else None
        versions = [param._version for param in params]
        optimizer.step()
        resumed.step()
        assert_same_bits([params, optimizer.state_dict()], [twins, resumed.state_dict()])
        assert [p._version > old for p, old in zip(params, versions, strict=True)] == [
            p.grad is not None for p in params
        ]
        assert optimizer.backends_used == resumed.backends_used


def test_a_parameter_that_returns_costs_no_new_buckets(monkeypatch):
    params, optimizer = make("AdamW", "c", [torch.ones(shape) for shape in SHAPES])
    monkeypatch.setattr(stepper, "sort_into_buckets", sort := mock.Mock(wraps=stepper.sort_into_buckets))
    for step in range(5 * len(params)):
        optimizer.zero_grad()
        params[step % len(params)].grad = torch.ones(SHAPES[step % len(params)])
        optimizer.step()
    assert sort.call_count == len(params)
    assert [optimizer.state[param]["step"].item() for param in params] == [5] * len(params)


def test_changes_to_a_resting_parameter_are_noticed():
    params, optimizer = make("AdamW", "c", [torch.ones(4, 4), torch.ones(4, 4)])
    twins = [param.detach().clone().requires_grad_() for param in params]
    reference = torch.optim.AdamW(twins)
    gradient = torch.arange(16.0).view(4, 4) / 100
    for step, resting_gradient in enumerate([gradient, None, None, gradient.T, None, gradient]):
        for each, (first, second) in ((optimizer, params), (reference, twins)):
            first.grad, second.grad = gradient, resting_gradient
            if step == 2:
                second.data = second.data + 1
                each.state[second]["exp_avg"] = torch.ones(4, 4)
            each.step()
    torch.testing.assert_close(params, twins)
