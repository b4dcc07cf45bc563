"""Eager joins small members and cuts large ones, and that changes no result."""

import optdsl_generated
import pytest
import torch

from optdsl import optim
from optdsl.lang import rule
from optdsl.runtime.eager import batches
from tests.support.same_bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*unsuitable storage")

SHAPES = [(8, 16)] * 9 + [(64,)] * 8 + [(4, 32), (), (), (3, 16), (0, 16), (0, 3)]
ELEMENTWISE = [name for name in optdsl_generated.__all__ if getattr(optim, name)._rule.is_elementwise]


@pytest.fixture
def packs(monkeypatch):
    """The packs of small members that were stepped as one tensor."""
    joined, scatter = [], batches.Pack.scatter
    monkeypatch.setattr(batches.Pack, "scatter", lambda pack, columns: joined.append(pack) or scatter(pack, columns))
    return joined


def train(cls, params, **options):
    generator = torch.Generator().manual_seed(0)
    params = [param.copy_(torch.randn(param.shape, generator=generator)).requires_grad_() for param in params()]
    optimizer = cls([{"params": params[:-1]}, {"params": params[-1:], "lr": 0.02}], lr=0.01, backend="eager", **options)
    for step in range(7):
        for index, param in enumerate(params):  # some start late, and so have other counts
            gradient = torch.randn(param.shape, generator=generator).to(param.dtype)
            param.grad = None if index == 0 and step in (0, 3) else torch.empty_like(param).copy_(gradient)
        optimizer.step()
    return params, optimizer.state_dict()["state"]


def train_one_by_one(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "can_cut", lambda tensors: False)
        patch.setattr(batches, "SMALL", 0)
        return train(*arguments, **options)


def of_shapes(shapes, dtype=torch.float32):
    return lambda: [torch.empty(shape, dtype=dtype) for shape in shapes]


@pytest.mark.sampled
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_rule_takes_the_same_steps(name):
    cls, params = getattr(optim, name), of_shapes(SHAPES, torch.float64)
    torch.testing.assert_close(train(cls, params), train_one_by_one(cls, params), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"amsgrad": True, "max_grad_norm": 1.0}),
        ("Rprop", {}),
    ],
)
def test_the_same_bits_in_any_layout(name, options, dtype, packs, monkeypatch):
    monkeypatch.setattr(batches, "BATCH", 1000)
    monkeypatch.setattr(batches, "SMALL", 250)
    options = options | {"rounding": "nearest"}

    def params():
        large = 50
        whole = of_shapes([*SHAPES, (large, 64), (3, 250)], dtype)()
        odd = [torch.empty(64, large).t(), torch.empty(16, 8).t(), torch.empty(16, 8).t(), torch.empty(16, 8).t()]
        return [torch.empty(8, 32, dtype=dtype)[:, ::2], *(each.to(dtype) for each in odd), *whole]

    cls = getattr(optim, name)
    assert_same_bits(train(cls, params, **options), train_one_by_one(cls, params, **options))
    assert packs


@rule
def Rotating(p, g, last, before, *, lr):  # noqa: N802
    """Each result is the old value of another tensor, or needs one after that has changed."""
    p, last, before = last - lr * g + 1.0 * before, p, last


def test_results_that_are_old_values(packs):
    assert_same_bits(train(Rotating, of_shapes(SHAPES)), train_one_by_one(Rotating, of_shapes(SHAPES)))
    assert packs


def test_a_gradient_that_is_the_parameter_itself():
    def run(alias):
        params = [torch.linspace(-1, 1, 9).requires_grad_() for _ in range(8)]
        optimizer = optim.Lion(params, lr=0.3, backend="eager")
        for step in range(3):
            for param in params:
                param.grad = param.detach() if alias and step else param.detach().clone()
            optimizer.step()
        return params, optimizer.state_dict()["state"]

    assert_same_bits(run(alias=True), run(alias=False))


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Lamb"])
def test_a_nan_stays_in_its_parameter_and_versions_rise(name):
    params = [torch.ones(4, 4, requires_grad=True) for _ in range(9)]
    for index, param in enumerate(params):
        param.grad = torch.full_like(param, torch.nan if index == 3 else 1.0)
    getattr(optim, name)(params, backend="eager").step()
    assert [bool(param.isnan().any()) for param in params] == [index == 3 for index in range(9)]
    assert all(param._version for param in params)


def test_members_are_joined_under_autocast_to_the_other_16_bit_type():
    def run(is_cast):
        params = [torch.full((8, 8), 1.0 + index, dtype=torch.bfloat16) for index in range(9)]
        for param in params:
            param.grad = torch.ones_like(param)
        with torch.autocast("cpu", torch.float16, enabled=is_cast):
            optim.Lion(params, lr=0.1, backend="eager", rounding="nearest").step()
        return params

    assert all(map(torch.equal, run(True), run(False)))
