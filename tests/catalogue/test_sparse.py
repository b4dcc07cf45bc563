"""Sparse gradients: torch's results and checkpoints, and work that follows the rows."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optdsl import optim
from optdsl.compiler.diagnostics import SpecError
from optdsl.lang import norm, rule
from tests.support.same_bits import assert_same_bits
from tests.triton.problem import INTERPRETER

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SETTINGS = {
    "SGD": [{}, {"maximize": True}, {"momentum": 0.9, "dampening": 0.1}],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5}],
    "SparseAdam": [{}, {"betas": (0.5, 0.8), "eps": 1e-2, "maximize": True}],
}
CASES = [(name, settings) for name, each in SETTINGS.items() for settings in each]
# With repeats, a row whose gradient is zero (0), no rows, and more rows than a stand-in had room for.
BATCHES = [[1, 1, 7], [7, 3, 0], [], [1], list(range(0, 600, 2)), [0, 599]]


def table(dtype=torch.float64, rows=600, cols=32):
    torch.manual_seed(0)
    return torch.nn.Embedding(rows, cols, sparse=True, dtype=dtype)


def backward(layer, rows):
    layer.zero_grad()
    rows = torch.tensor(rows, dtype=torch.long)
    (layer(rows).square() * (rows != 0)[:, None]).sum().backward()


def train(layer, optimizer, batches=BATCHES, dense=False):
    for rows in batches:
        backward(layer, rows)
        layer.weight.grad = given = layer.weight.grad.to_dense() if dense else layer.weight.grad
        optimizer.step()
        assert layer.weight.grad is given
    return layer.weight


@pytest.mark.parametrize("backend", ["eager", "c", pytest.param("triton", marks=INTERPRETER)])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_results_are_torchs(name, settings, backend):
    ours, theirs = table(), table()
    optimizer = getattr(optim, name)(ours.parameters(), lr=0.1, backend=backend, **settings)
    expected = train(theirs, getattr(torch.optim, name)(theirs.parameters(), lr=0.1, **settings))
    torch.testing.assert_close(train(ours, optimizer), expected, rtol=1e-10, atol=1e-12)
    assert optimizer.backends_used == {backend}
    assert list(optimizer.state) == [ours.weight] and optimizer.state[ours.weight]["step"] == len(BATCHES)


@pytest.mark.parametrize(("saver", "loader"), [(torch.optim, optim), (optim, torch.optim)], ids=["in", "out"])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_a_checkpoint_crosses_over(name, settings, saver, loader):
    layer, twin = table(), table()
    first, second = (getattr(module, name)(layer.parameters(), lr=0.1, **settings) for module in (saver, loader))
    train(layer, first, BATCHES[:2])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    expected = train(twin, getattr(torch.optim, name)(twin.parameters(), lr=0.1, **settings))
    torch.testing.assert_close(train(layer, second, BATCHES[2:]), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {"weight_decay": 0.1}),
        (torch.float64, {"max_grad_norm": 0.5}),
        (torch.bfloat16, {"rounding": "kahan", "state_dtype": torch.float32}),
    ],
)
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_options_give_what_they_give_on_the_dense_gradient(name, dtype, options):
    layer, twin = table(dtype), table(dtype)
    sparse, dense = (getattr(optim, name)(each.parameters(), lr=0.1, **options) for each in (layer, twin))
    torch.testing.assert_close(train(layer, sparse), train(twin, dense, dense=True), rtol=1e-12, atol=1e-15)
    torch.testing.assert_close(sparse.state_dict()["state"], dense.state_dict()["state"], rtol=1e-12, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_narrow_formats_leave_other_rows_alone_and_resume_bit_for_bit():
    def make():
        layer = table(torch.bfloat16)
        return layer, optim.SparseAdam(layer.parameters(), 0.01, state_dtype=torch.int8, rounding="stochastic")

    (layer, optimizer), (resumed_layer, resumed), wide = make(), make(), table(torch.bfloat16).float()
    train(layer, optimizer, BATCHES[:2])
    resumed_layer.load_state_dict(layer.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_bits(train(layer, optimizer, BATCHES[2:]), train(resumed_layer, resumed, BATCHES[2:]))
    assert "exp_avg_int8" in optimizer.state[layer.weight]
    assert torch.equal(layer.weight[9::2][:-1], table(torch.bfloat16).weight[9::2][:-1])
    expected = train(wide, torch.optim.SparseAdam(wide.parameters(), 0.01))
    torch.testing.assert_close(layer.weight.float(), expected, rtol=0, atol=0.04)


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (
            result.is_sparse or function.is_view or function._schema.is_mutable
        ):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("name", SETTINGS)
def test_a_step_makes_and_sweeps_nothing_of_the_tables_size(name):
    layer = table(torch.float32, rows=20_000)
    optimizer = getattr(optim, name)(layer.parameters(), lr=0.1)
    train(layer, optimizer, BATCHES[:1])
    backward(layer, [5, 6])
    with LargestResult() as largest:
        optimizer.step()
    assert 0 < largest.elements <= 4096
    assert " 4,096 elements" in optimizer.explain()


def test_dense_and_sparse_parameters_are_clipped_and_skipped_together():
    def run(module):
        layer, bias = table(torch.float32), torch.ones(32, requires_grad=True)
        params, scaler = [bias, layer.weight], torch.amp.GradScaler("cpu", init_scale=4.0)
        optimizer = optim.Combined(optim.SGD([bias], 0.1), optim.Adagrad([layer.weight], 0.1), max_grad_norm=1.0)
        for slope in (torch.inf, 1.0, 2.0):
            optimizer.zero_grad()
            scaler.scale((slope * layer(torch.tensor([2, 4])) * bias).sum()).backward()
            layer.weight.grad = layer.weight.grad if module == "sparse" else layer.weight.grad.to_dense()
            scaler.step(optimizer)
            scaler.update()
        return params

    torch.testing.assert_close(run("sparse"), run("dense"))


def test_a_gradient_of_single_elements_and_stepping_in_backward():
    param, twin = (torch.ones(3, 4).T.requires_grad_() for _ in range(2))
    for each, optimizer in ((param, optim.SparseAdam([param], 0.1)), (twin, torch.optim.SparseAdam([twin], 0.1))):
        for step in range(3):
            each.grad = torch.eye(4, 3).roll(step, 0).to_sparse()
            optimizer.step()
    torch.testing.assert_close(param, twin)

    layer, ordinary = table(), table()
    handle = optim.step_in_backward(optimizer := optim.SparseAdam(layer.parameters(), 0.1))
    for rows in BATCHES:
        backward(layer, rows)
        optimizer.step()
    handle.remove()
    assert_same_bits(layer.weight, train(ordinary, optim.SparseAdam(ordinary.parameters(), 0.1)))


def test_other_rules_refuse_before_anything_changes():
    layer = table()
    with pytest.raises(RuntimeError, match=r"gradient of parameter 0 .* is sparse"):
        train(layer, optimizer := optim.AdamW(layer.parameters()))
    assert not optimizer.state and torch.equal(layer.weight, table().weight)


def test_a_spec_that_could_not_be_right_on_rows_is_refused():
    with pytest.raises(SpecError, match="element by element"):

        @rule(sparse_unless=[])
        def Normalised(p, g, *, lr=0.1):  # noqa: N802
            p -= lr * g / norm(g)

    with pytest.raises(SpecError, match="element by element"):

        @rule(sparse_unless=[])
        def PerElement(p, g, *, lr=0.1):  # noqa: N802
            p -= lr * g / p.numel()

    with pytest.raises(SpecError, match="'decay' is not one"):

        @rule(sparse_unless=["decay"])
        def Misspelt(p, g, *, lr=0.1, weight_decay=0.0):  # noqa: N802
            p -= lr * (g + weight_decay * p)
