"""Eager steps many like members at once, and that changes no result."""

import optdsl_generated
import pytest
import torch

from optdsl import optim
from optdsl.lang import rule
from optdsl.runtime.eager import batches, mapped, recording, replayed, runner
from tests.support.same_bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*unsuitable storage")

SHAPES = [(8, 16)] * 9 + [(64,)] * 8 + [(4, 32), (), (0, 3)]
WITHOUT_PRODUCTS = [
    name
    for name in optdsl_generated.__all__
    if not ((step := getattr(optim, name)._rule.step).has_torch_code or step.totals or step.identity_slot)
]


@pytest.fixture
def together(monkeypatch):
    """The names of the ways in which members were stepped together."""
    ways = set()
    for owner, name in ((recording.Replay, "run"), (mapped.Mapped, "_run_stack")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, owner=owner, run=original: ways.add(owner.__name__) or run(*a))
    return ways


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
        patch.setattr(runner, "_can_have_cohorts", lambda *_: False)
        return train(*arguments, **options)


def of_shapes(shapes, dtype=torch.float32):
    return lambda: [torch.empty(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("name", WITHOUT_PRODUCTS)
def test_every_rule_takes_the_same_steps(name, together):
    cls = getattr(optim, name)
    params = of_shapes([shape for shape in SHAPES if len(shape) == 2 or not cls._rule.matrix_view], torch.float64)
    found, expected = train(cls, params), train_one_by_one(cls, params)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12, equal_nan=True)  # as is an empty mean
    assert together


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"amsgrad": True, "max_grad_norm": 1.0}),
        ("NAdam", {}),
        ("Rprop", {}),
    ],
)
def test_a_replay_gives_the_same_bits_in_any_layout(name, options, dtype, together, monkeypatch):
    monkeypatch.setattr(replayed, "_PIECE", 1000)

    def params():
        large = 50
        whole = of_shapes([*SHAPES, (large, 64), (3, batches.SMALL)], dtype)()
        odd = [torch.empty(64, large).t(), torch.empty(16, 8).t(), torch.empty(16, 8).t(), torch.empty(16, 8).t()]
        return [torch.empty(8, 32, dtype=dtype)[:, ::2], *(each.to(dtype) for each in odd), *whole]

    cls = getattr(optim, name)
    assert_same_bits(train(cls, params, **options), train_one_by_one(cls, params, **options))
    assert together == {"Replay"}


@rule
def Rotating(p, g, last, before, *, lr):  # noqa: N802
    """Each result is the old value of another tensor, or needs one after that has changed."""
    p, last, before = last - lr * g + 1.0 * before, p, last


@rule
def Remainder(p, g, *, lr):  # noqa: N802
    p = p - lr * (g % 0.5)


@pytest.mark.parametrize(("cls", "ways"), [(Rotating, {"Replay"}), (Remainder, set())])
def test_old_values_and_unknown_operations(cls, ways, together):
    assert_same_bits(train(cls, of_shapes(SHAPES)), train_one_by_one(cls, of_shapes(SHAPES)))
    assert together == ways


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
def test_a_nan_stays_in_its_parameter_and_versions_rise(name, together):
    params = [torch.ones(4, 4, requires_grad=True) for _ in range(9)]
    for index, param in enumerate(params):
        param.grad = torch.full_like(param, torch.nan if index == 3 else 1.0)
    getattr(optim, name)(params, backend="eager").step()
    assert [bool(param.isnan().any()) for param in params] == [index == 3 for index in range(9)]
    assert together and all(param._version for param in params)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "NovoGrad"])
def test_stacks_agree_to_rounding_in_narrower_types(name, dtype, tolerance, together):
    cls, params = getattr(optim, name), of_shapes(SHAPES[:-1], dtype)
    torch.testing.assert_close(train(cls, params), train_one_by_one(cls, params), rtol=tolerance, atol=1e-6)
    assert together == {"Mapped"}


@pytest.mark.parametrize("modifier", ["Monitored", "Averaged", "Cautious"])
def test_a_modified_rule_takes_the_same_steps(modifier, together):
    cls, params = getattr(optim, modifier)(optim.AdamW), of_shapes(SHAPES[:-1], torch.float64)
    torch.testing.assert_close(train(cls, params), train_one_by_one(cls, params), rtol=1e-9, atol=1e-12)
    assert together


def test_stacks_are_taken_under_autocast_to_the_other_16_bit_type():
    def run(is_cast):
        params = [torch.full((8, 8), 1.0 + index, dtype=torch.bfloat16) for index in range(9)]
        for param in params:
            param.grad = torch.ones_like(param)
        with torch.autocast("cpu", torch.float16, enabled=is_cast):
            optim.Lamb(params, lr=0.1, backend="eager", rounding="nearest").step()
        return params

    assert all(map(torch.equal, run(True), run(False)))
