"""Random numbers in rules: their distribution, and what they do and do not depend on."""

# ruff: noqa: N802, N803, N806, F841

import copy

import pytest
import torch

from optdsl.lang import Inferred, rand_like, randn, randn_like, rule
from optdsl.runtime.params import draws
from tests.support.same_bits import assert_same_bits

SIZE = 100_000
NOISE = 4 / SIZE**0.5  # four standard errors of a mean or a correlation


@rule
def Draw(p, g, uniform, second):
    p, uniform, second = randn_like(p), rand_like(p), randn_like(p)


@rule
def Sketch(p, g, S: Inferred, *, k=50):
    S = randn(p.shape[-1], k)
    p = p + (rand_like(0) < 0.25)


def drawn(cls=Draw, shapes=((SIZE,),), steps=1, keys=None, **options):
    params = [torch.zeros(shape) for shape in shapes]
    optimizer = cls([{"params": params, **(keys or {})}], **options)
    for p in params:
        p.grad = torch.zeros_like(p)
    for _ in range(steps):
        optimizer.step()
    return params, optimizer


def test_the_quantile_function_is_torchs_over_all_that_can_be_drawn():
    probabilities = (torch.arange(0, 2**23, dtype=torch.float64) * 2 + 1) / 2**24
    assert (draws.normal(probabilities) - torch.special.ndtri(probabilities)).abs().max() < 2e-6


def test_the_distributions():
    (p,), optimizer = drawn()
    ranks = (torch.arange(SIZE) + 0.5) / SIZE
    for shares in (torch.special.ndtr(p), optimizer.state[p]["uniform"]):
        assert (shares.sort().values - ranks).abs().max() < 1.95 / SIZE**0.5  # Kolmogorov's test at 0.1%


def test_calls_parameters_steps_seeds_and_neighbours_are_independent():
    (p, other), optimizer = drawn(shapes=[(SIZE,)] * 2)
    state = optimizer.state[p]
    series = [p, p.roll(1), other, state["second"], state["uniform"], drawn(steps=2)[0][0], drawn(seed=1)[0][0]]
    for stack in (torch.stack(series), torch.stack(series).square()):
        assert (stack.corrcoef() - torch.eye(len(series))).abs().max() < NOISE


@pytest.mark.parametrize("cls", [Draw, Sketch])
@pytest.mark.parametrize("keys", [{}, {"chunks": 2}, {"chunks": (1, 5)}], ids=str)
def test_back_ends_agree_to_the_bit(cls, keys):
    found = [drawn(cls, [(6, 3001), (6, 5), (6, 5)], 3, keys, seed=2**40, backend=name) for name in ("eager", "c")]
    assert_same_bits(*((params, optimizer.state_dict()["state"]) for params, optimizer in found))


def test_layout_and_torchs_generator_change_nothing():
    p = torch.zeros(30, 20).T
    p.grad, before = torch.zeros_like(p), torch.get_rng_state()
    Draw([p]).step()
    assert torch.equal(p, drawn(shapes=[(20, 30)])[0][0]) and torch.equal(torch.get_rng_state(), before)


def test_a_resumed_run_draws_on():
    params, optimizer = drawn(shapes=[(50,)], seed=5, steps=2)
    resumed_params, resumed = drawn(shapes=[(50,)], steps=0)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    resumed.step()
    assert_same_bits(resumed_params, params)


def test_matrices_and_numbers_differ_between_parameters_and_chunks():
    params, optimizer = drawn(Sketch, [(4, SIZE // 50)] * 2, keys={"chunks": 2})
    stack = torch.cat([optimizer.state[p]["S"].flatten(1) for p in params])
    assert (stack.cov() - torch.eye(4)).abs().max() < 1.5 * NOISE
    coins = torch.stack([p[0, 0] for p in drawn(Sketch, [(2, 2)] * 400, steps=4, k=1)[0]])
    assert coins.mean().item() == pytest.approx(1, abs=0.18) and coins.var().item() == pytest.approx(0.75, abs=0.2)


@pytest.mark.parametrize("seed", [-1, 0.5, 2**53])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="seed"):
        drawn(seed=seed)


def test_the_docstring_says_that_runs_need_their_own_seeds():
    assert "different seeds" in Draw.__doc__
