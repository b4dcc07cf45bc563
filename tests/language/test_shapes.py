"""State of other shapes than the parameter's, matrices, sums over the model and further methods."""

import math

import pytest
import torch

from tests.support.spec_text import stepped, tensor

pytestmark = pytest.mark.parametrize("backend", ["eager", "c"])


def noise(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def test_each_kind_of_state_has_its_shape_and_dtype(define, backend):
    cls = define("""
        @rule
        def R(p, g, plain, copy: Weights, number: Scalar, rows: Rows, cols: "Cols"):
            plain, copy = g, p
            number += 1 + 2**-40
            rows, cols = mean(g, dim=-1), mean(g, dim=-2)
            p = rows * cols / mean(rows, dim=-2)
    """)
    p, g = noise(2, 3, 4, dtype=torch.float32), noise(2, 3, 4, dtype=torch.float32).abs()
    before, p.grad = p.clone(), g
    optimizer = cls([p], backend=backend, state_dtype=torch.bfloat16)
    optimizer.step()
    state, rows, cols = optimizer.state[p], g.mean(-1, True), g.mean(-2, True)
    assert state["plain"].dtype == torch.bfloat16 and torch.equal(state["copy"], before)
    assert state["number"].shape == () and state["number"].item() == 1 + 2**-40
    torch.testing.assert_close((state["rows"], state["cols"], p), (rows, cols, rows * cols / rows.mean(-2, True)))


def test_what_does_not_vary_within_a_parameter_is_computed_in_float64(define, backend):
    p = torch.zeros(3)
    p.grad = torch.ones(3)
    cls = define("@rule\ndef R(p, g, step, *, beta=1 - 2**-30):\n    p = g * ((1 - beta**step) * 2**30)")
    cls([p], backend=backend).step()
    assert p.tolist() == [1, 1, 1]


def test_a_rank_that_the_rule_cannot_take_is_refused_by_name(define, backend):
    cls = define("@rule\ndef R(p, g):\n    p = mean(g, dim=-2)")
    with pytest.raises(ValueError, match=r"at least 2 dimensions, but got .*'bias'"):
        cls(torch.nn.Linear(2, 2).named_parameters(), backend=backend)


def test_state_that_a_rank_never_mentions_is_not_created(define, backend):
    cls = define("""
        @rule
        def R(p, g, rows: Rows, full):
            if p.ndim > 1:
                rows += sum(g, dim=-1)
            else:
                full += g
    """)
    for shape, name in [((2, 3), "rows"), ((3,), "full")]:
        p, optimizer = stepped(cls, noise(*shape), noise(*shape), backend=backend)
        assert optimizer.state[p].keys() == {"step", name}


def test_a_matrix_has_one_row_for_each_index_of_the_first_axis(define, backend):
    cls = define("@rule\ndef R(p: Matrix, g):\n    p = g / norm(g, dim=-1) + p.shape[1] + 100 * p.ndim")
    g = noise(3, 2, 2, 2)
    expected = g / g.flatten(1).norm(dim=1).view(3, 1, 1, 1) + 408
    torch.testing.assert_close(stepped(cls, 0 * g, g, backend=backend)[0], expected)


def test_a_total_spans_all_groups_and_shared_state_shows_in_each(define, backend):
    cls = define("""
        @rule
        def R(p, g, d: Shared, *, lr=1.0, start=100.0):
            if is_new(d):
                d = start
            d += total(lr * g)
            p = d + total(1)
    """)
    first, second, idle = tensor([0, 0]), tensor([0]), tensor([0])
    first.grad, second.grad = tensor([1, 2]), tensor([4])
    optimizer = cls([{"params": [first, idle]}, {"params": [second], "lr": 10}], backend=backend)
    optimizer.step()
    optimizer.step()
    assert [group["d"] for group in optimizer.param_groups] == [186, 186]
    assert (first.tolist(), second.tolist(), idle.tolist()) == ([188, 188], [188], [0])
    with pytest.raises(ValueError, match="must agree on start"):
        cls([{"params": [first]}, {"params": [second], "start": 1}])


@pytest.mark.parametrize("condition", ["p.ndim > 1", "flag", "amax(g) > 1"])
def test_a_total_is_over_the_parameters_that_reach_it_whoever_reads_it(define, backend, condition):
    cls = define(f"""
        @rule
        def R(p, g, *, flag=False):
            everyone = total(g)
            if {condition}:
                p = 100 * everyone + total(g)
    """)
    matrix, vector = tensor([[0]]), tensor([0])
    matrix.grad, vector.grad = tensor([[2]]), tensor([1])
    cls([{"params": [matrix], "flag": True}, {"params": [vector]}], backend=backend).step()
    assert (matrix.item(), vector.item()) == (302, 0)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 3, 3)])
def test_matrix_products_in_a_counted_loop_with_a_transpose_for_some_shapes(define, backend, shape):
    cls = define("""
        @rule
        def R(p, g, *, turns=3):
            tall = g.shape[-2] > g.shape[-1]
            x = g.mT if tall else g
            for _ in range(turns):
                x = x - 0.01 * (x @ x.mT) @ x
            p = x.mT if tall else x
    """)
    expected = g = noise(*shape)
    for _ in range(3):
        expected = expected - 0.01 * expected @ expected.mT @ expected
    torch.testing.assert_close(stepped(cls, 0 * g, g, backend=backend)[0], expected)


def test_a_product_of_casts_is_in_bfloat16(define, backend):
    cls = define("@rule\ndef R(p, g):\n    x = bfloat16(g)\n    p = x @ x.mT @ x")
    g = tensor([[1, 2**-5], [0, 1.001]])
    short = g.bfloat16()
    assert stepped(cls, 0 * g, g, backend=backend)[0].tolist() == (short @ short.mT @ short).tolist()


def test_methods_share_the_state_and_the_runtime_keeps_the_mode(define, backend):
    cls = define('''
        @rule
        def R(p, g, z: Weights, step, *, shift=10.0):
            z += g

        @R.method
        def eval(p, z, *, shift):
            """Move to where the loss is measured."""
            p += shift * z

        @R.method
        def train(p, z, *, shift):
            p -= shift * z

        @R.method
        def probe(p, g, step):
            p += g * step
    ''')
    p, optimizer = stepped(cls, [0], [1], [1], backend=backend)
    assert cls.eval.__doc__ == "Move to where the loss is measured."
    positions = []
    for method in ("train", "eval", "eval", "train", "train", "probe", "probe", "eval"):
        getattr(optimizer, method)()
        positions.append(p.item())
    assert positions == [0, 20, 20, 0, 0, 2, 4, 24]
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step()


@pytest.mark.parametrize("shape", [(3, 4, 6), (2, 2, 6, 4)])
@pytest.mark.parametrize(("operand", "tolerance"), [("g", 1e-12), ("bfloat16(g)", 0.05)])
def test_newton_schulz_treats_each_matrix_of_a_stack_alone(define, backend, shape, operand, tolerance):
    cls = define(f"@rule\ndef R(p, g):\n    p = newton_schulz({operand})")
    g = noise(*shape) * 100.0 ** torch.arange(math.prod(shape[:-2])).view(*shape[:-2], 1, 1)
    left, values, right = torch.linalg.svd(g, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left * values.unsqueeze(-2) @ right
    error = stepped(cls, 0 * g, g, backend=backend)[0] - expected
    assert (error.norm(dim=(-2, -1)) <= tolerance * expected.norm(dim=(-2, -1))).all()


def test_a_matrix_has_the_sizes_of_the_axes_that_it_folds(define, backend):
    cls = define("@rule\ndef R(p: Matrix, g):\n    p = p.shape[1] + 100 * p.shape[2]")
    g = noise(2, 3, 4, 5)
    assert (stepped(cls, 0 * g, g, backend=backend)[0] == 460).all()
    with pytest.raises(ValueError, match="at least 3 dimensions"):
        cls([torch.zeros(2, 3)])


@pytest.mark.parametrize(("annotation", "shape"), [("Matrix", (3, 2, 2)), ("Tensor", (3, 4))])
def test_a_1_by_1_product_is_stored_in_a_scalar(define, backend, annotation, shape):
    cls = define(f"""
        @rule
        def R(p: {annotation}, g, last: Scalar, average: Scalar):
            last = sum(g, dim=-1).mT @ g @ sum(g, dim=-2).mT
            average = ema(average, last, 0.5)
            p = g * average
    """)
    g = noise(*shape)
    expected = g.flatten(1).sum(1) @ g.flatten(1) @ g.flatten(1).sum(0)
    p, optimizer = stepped(cls, 0 * g, g, g, backend=backend, chunks=1)
    found = optimizer.state[p]["last"], optimizer.state[p]["average"], p
    torch.testing.assert_close(found, (expected, 0.75 * expected, 0.75 * expected * g))


def test_a_stack_is_refused_only_where_its_products_would_go_into_a_scalar(define, backend):
    cls = define("""
        @rule
        def R(p, g, size: Scalar, *, by_product=True):
            size = sum(g, dim=-1).mT @ sum(g, dim=-1) if by_product else sum(g)
    """)
    g = noise(2, 3, 4)
    with pytest.raises(ValueError, match="at most 2 dimensions, as size is one number"):
        cls([g], backend=backend)
    p, optimizer = stepped(cls, g, g, backend=backend, by_product=False)
    torch.testing.assert_close(optimizer.state[p]["size"], g.sum())
