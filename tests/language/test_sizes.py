"""A size stays the parameter's rows or columns, however it travels."""

import textwrap

import pytest
import torch

from tests.support.spec_text import faults, import_file, stepped, write

HELPERS = """
def same(*values):
    return values

def sides(x):
    m, n = x.shape
    return m, n

def last_two(shape):
    return shape[-2:]

def with_default(m, n, scale=1):
    return m, n
"""
# Each gives `rows` and `cols` of a matrix.
MATRIX_ROUTES = [
    "rows, cols = p.shape",
    "cols, rows = g.mT.shape",
    "(rows, _), (_, cols) = (g @ g.mT).shape, (g.mT @ g).shape",
    "rows, cols = mean(g, dim=-1).shape[0], mean(g, dim=-2).shape[1]\nassert p.ndim == 2",
    "rows, cols = p.size()",
    "assert p.dim() == 2\nrows, cols = len(p), p.size(1)",
    "assert p.ndim <= 2\nrows, cols = p.shape[:2]",
    "assert 1 < len(p.shape) < 3\ncols, rows = p.shape[::-1]",
    "rows, *rest = p.shape\n(cols,) = rest",
    "rows, cols = sides(g)",
    "rows, cols = tuple(p.shape)",
    "assert p.ndim == 2\nrows, cols = same(*p.shape)",
    "assert p.ndim == 2\nrows, cols = with_default(*p.shape)",
    "assert p.ndim == 2\nrows = cols = 1\nfor n in p.shape:\n    rows, cols = cols, n",
    "rows, cols = p.shape\nfor _ in range(turns):\n    rows, cols = g.shape",
    "rows, cols = p.shape if turns > 1 else g.shape",
]
# These serve a stack of matrices too.
STACK_ROUTES = [
    "rows, cols = p.shape[-2:]",
    "*_, rows, cols = p.shape",
    "*lead, cols = p.size()\nrows = lead[-1]",
    "rows, cols = p.shape[:-1][-1], p.size(-1)",
    "rows, cols = last_two(g.shape)",
    "_, rows, cols = (1, *p.shape[-2:])",
    "rows, cols = p.shape[-2:-1] + p.shape[-1:]",
    "rows, cols = p.shape[-2 if turns > 0 else -2], p.shape[-1]",
]
USE = """
left = 0.5 * left + g @ g.mT + eye(rows)
p = left @ (g + 0 * randn(rows, cols)) @ (g.mT @ g + cols * eye(cols))
"""


def spec(folder, body, annotation="Tensor", states="left: Inferred,"):
    head = f"@rule\ndef R(p: {annotation}, g, {states} *, turns=2):\n"
    return write(folder, HELPERS + head + textwrap.indent(body, "    "))


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def assert_is_used(path, shape, backend="eager"):
    g, (rows, cols) = noise(*shape), shape[-2:]
    p, optimizer = stepped(import_file(path).R, 0 * g, g, backend=backend)
    assert optimizer.state[p]["left"].shape == (*shape[:-1], rows)
    torch.testing.assert_close(p, (g @ g.mT + torch.eye(rows)) @ g @ (g.mT @ g + cols * torch.eye(cols)))


@pytest.mark.parametrize("annotation", ["Tensor", "Matrix"])
@pytest.mark.parametrize("lines", MATRIX_ROUTES + STACK_ROUTES)
def test_the_sizes_of_a_matrix_are_its_rows_and_columns(tmp_path, lines, annotation):
    assert_is_used(spec(tmp_path, lines + USE, annotation), (3, 5))


@pytest.mark.parametrize("lines", [*STACK_ROUTES, "_, _, rows, cols = p.shape", "_, rows, cols = p.shape[1:]"])
def test_the_last_sizes_of_a_stack_are_its_rows_and_columns(tmp_path, lines):
    assert_is_used(spec(tmp_path, lines + USE), (2, 4, 3, 5))


def test_a_kernel_takes_unpacked_sizes(tmp_path):
    assert_is_used(spec(tmp_path, MATRIX_ROUTES[0] + USE), (3, 5), "c")


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_branches_on_the_rank_tell_the_axes(tmp_path, backend):
    body = "n = p.shape[0]\nif p.ndim < 2 or p.ndim > 2:\n    p = g\nelse:\n    p = (g @ g.mT + n * eye(n)) @ g"
    cls, g = import_file(spec(tmp_path, body, states="")).R, noise(3, 5)
    torch.testing.assert_close(stepped(cls, g, g, backend=backend)[0], g @ g.mT @ g + 3 * g)
    torch.testing.assert_close(stepped(cls, g[0], g[0], backend=backend)[0], g[0])


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_a_value_made_before_the_rank_is_known_fits_afterwards(tmp_path, backend):
    body = "one = eye(p.shape[0])\nzero = 0 * randn(p.shape[0], p.shape[1])\nassert p.ndim == 2\np = one @ g + zero"
    g = noise(3, 5)
    torch.testing.assert_close(stepped(import_file(spec(tmp_path, body, states="")).R, g, g, backend=backend)[0], g)


@pytest.mark.parametrize("size", ["min(p.shape)", "min(*p.shape)", "min(p.shape[-2:])", "min(rows, cols)"])
def test_the_least_size_is_that_of_a_decomposition(tmp_path, size):
    body = f"rows, cols = p.shape\nu, s, vh = svd(g)\np = u @ (s * eye({size})) @ vh"
    g = noise(3, 5)
    torch.testing.assert_close(stepped(import_file(spec(tmp_path, body, states="")).R, 0 * g, g)[0], g)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_an_index_may_be_a_choice(tmp_path, shape):
    body = (
        "tall = p.size(-2) > p.size(-1)\nx = g.mT if tall else g\np = sum(x @ x.mT * eye(p.shape[-1 if tall else -2]))"
    )
    g = noise(*shape)
    p = stepped(import_file(spec(tmp_path, body, states="")).R, g, g)[0]
    torch.testing.assert_close(p, g.square().sum().expand(shape))


@pytest.mark.parametrize(
    "expression",
    [
        "len(s[1:])",
        "len(s[2:-3])",
        "s[1:][0]",
        "s[1:-1][-1]",
        "s[1:][1:][0]",
        "s[:3][-1]",
        "max(s[-3:-1])",
        "len(s[:0])",
    ],
)
def test_slices_have_pythons_values(tmp_path, expression):
    g = noise(2, 3, 4, 5)
    cls = import_file(spec(tmp_path, f"s = p.shape\np = {expression}", states="")).R
    assert (stepped(cls, g, g)[0] == eval(expression, {"s": g.shape})).all()


@pytest.mark.parametrize(
    ("lines", "shape", "words"),
    [
        ("p, _ = p.shape", (2, 3, 4), "must have 2 dimensions"),
        ("p, _ = p.shape[1:]", (2, 3), "must have 3 dimensions"),
        ("p, *_, _ = p.shape", (2,), "at least 2 dimensions"),
        ("p = p.shape[1:-1][0]", (2, 3), "at least 3 dimensions"),
    ],
)
def test_a_rank_that_lacks_the_axes_is_refused(tmp_path, lines, shape, words):
    with pytest.raises(ValueError, match=words):
        import_file(spec(tmp_path, lines, states="")).R([torch.zeros(shape)])


@pytest.mark.parametrize(
    ("lines", "annotation", "code"),
    [
        ("rows, cols = p.shape\np = eye(cols) @ g", "Tensor", "shapes"),
        ("p = eye(p.shape[0]) @ g", "Tensor", "shapes"),
        ("lead, rows, cols = p.shape\np = eye(lead) @ g", "Tensor", "shapes"),
        ("if turns > 1:\n    assert p.ndim == 2\np = eye(p.shape[0]) @ g", "Tensor", "shapes"),
        ("assert p.ndim == 4\np = eye(p.shape[2]) @ g", "Matrix", "shapes"),
        ("p = min(p.shape)", "Tensor", "wrong-kind"),
        ("p = g[1:]", "Tensor", "wrong-kind"),
        ("p = p.shape[::-1][0]", "Tensor", "index"),
        ("p = p.shape[turns:][0]", "Tensor", "index"),
        ("p = p.shape[::0][0]", "Matrix", "index"),
        ("p, _, _, *_ = p.shape", "Matrix", "unpacking"),
    ],
)
def test_a_size_that_may_be_another_axis_is_reported(tmp_path, lines, annotation, code):
    assert [fault.code for fault in faults(spec(tmp_path, lines, annotation, states=""))] == [code]
