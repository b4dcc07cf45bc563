"""The Newton-Schulz helpers against the same polynomials on singular values, and the products that they take."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from optdsl import lang, optim
from tests.support.spec_text import stepped

ITERATIONS = ["newton_schulz", "gram_newton_schulz"]


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def on_singular_values(g, steps, schedule=lambda _: (3.4445, -4.775, 2.0315)):
    left, values, right = torch.linalg.svd(g, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for a, b, c in map(schedule, range(steps)):
        values = a * values + b * values**3 + c * values**5
    return left * values.unsqueeze(-2) @ right


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("iteration", ITERATIONS)
@pytest.mark.parametrize("shape", [(4, 12), (5, 5), (2, 2, 9, 4)], ids=str)
def test_any_number_of_turns_on_each_matrix_alone(define, backend, iteration, shape):
    call = f"{iteration}(g, steps, schedule=polar_express if express else None)"
    cls = define(f"@rule\ndef R(p, g, *, steps=5, express=False):\n    p = {call}")
    g = noise(*shape) * 100.0 ** torch.arange(math.prod(shape[:-2])).view(*shape[:-2], 1, 1)
    for steps in range(10):
        for express, schedule in ((False, ()), (True, (lang.polar_express,))):
            found = stepped(cls, 0 * g, g, backend=backend, steps=steps, express=express)[0]
            torch.testing.assert_close(found.detach(), on_singular_values(g, steps, *schedule), rtol=0, atol=1e-10)


def test_polar_express_takes_every_singular_value_from_a_thousandth_to_one():
    values = torch.cat([torch.logspace(-3, 0, 2000, dtype=torch.float64), torch.tensor([1.005])])
    errors = []
    for a, b, c in map(lang.polar_express, range(9)):
        values = a * values + b * values**3 + c * values**5
        errors.append((values - 1).abs().max().item())
    assert errors[4] < 0.16 and errors[8] < 1e-12


@pytest.mark.parametrize("iteration", ITERATIONS)
@pytest.mark.parametrize("schedule", ["None", "polar_express"])
@pytest.mark.parametrize("decay", [0, 1, 3, 30])
def test_bfloat16_stays_bounded_down_to_rank_one(define, iteration, schedule, decay):
    cls = define(f"@rule\ndef R(p, g):\n    p = {iteration}(bfloat16(g), schedule={schedule})")
    left, _, right = torch.linalg.svd(noise(64, 256), full_matrices=False)
    g = left * torch.arange(1.0, 65).double() ** -decay @ right
    assert torch.linalg.matrix_norm(stepped(cls, 0 * g, g)[0], 2) < 1.5


@pytest.mark.parametrize(("shape", "cubes"), [((8, 32), 30), ((32, 8), 30), ((8, 8), 15), ((8, 12), 20)])
def test_the_gram_form_takes_no_needless_product(shape, cubes):
    p = torch.zeros(shape)
    p.grad = noise(*shape).float()
    with FlopCounterMode(display=False) as counter:
        optim.GramMuon([p], backend="eager").step()
    assert counter.get_total_flops() == 2 * cubes * 8**3
