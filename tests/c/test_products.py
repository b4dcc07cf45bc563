"""The kernel for matrix products, against float64."""

import functools
import itertools

import pytest
import torch

from optdsl.runtime.backend.products import Product
from optdsl.runtime.c import products
from optdsl.runtime.params.widths import cpu_features

pytestmark = pytest.mark.skipif(
    not cpu_features().get("avx512_bf16") or cpu_features().get("amx_bf16"), reason="torch takes all products here"
)


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def matrix(request):
    return functools.partial(surrounded, request.param)


def surrounded(dtype, shape, seed, transposed=False):
    """It lies inside a larger one full of NaN, which shows any read past its edges."""
    *lead, rows, cols = shape
    rows, cols = (cols, rows) if transposed else (rows, cols)
    inner = torch.full((*lead, rows + 2, cols + 3), torch.nan, dtype=dtype)[..., 1:-1, 2:-1]
    inner.copy_(torch.randn(inner.shape, generator=torch.Generator().manual_seed(seed)))
    return inner.mT if transposed else inner


def add_product(x, y, z, a, b, **more):
    stacks = [None if each is None else each.reshape(-1, *each.shape[-2:]) for each in (y, z, x)]
    product = Product(*stacks[:2], b, stacks[2], a, **more)
    products.bind(product, out := y.new_empty(product.shape))()
    return out.view(*y.shape[:-1], -1)


def test_a_diagonal_is_added(matrix):
    y = matrix((2, 70, 40), 0).sign()
    found = add_product(None, y, 2 * y.mT, 0.0, 1.0, diagonal=3.0)
    assert torch.equal(found, 2 * y @ y.mT + 3 * torch.eye(70, dtype=y.dtype))


def assert_rounded_once(x, y, z):
    exact = -0.75 * (y.double() @ z.double()) + (0 if x is None else 1.5 * x.double())
    torch.testing.assert_close(
        add_product(x, y, z, 1.5, -0.75).double(), exact, rtol=torch.finfo(y.dtype).eps / 2, atol=2e-4
    )


@pytest.mark.parametrize("lead", [(), (3,), (2, 2)])
@pytest.mark.parametrize(
    ("rows", "inner", "cols"), [(32, 64, 32), (8, 769, 8), (33, 7, 95), (130, 67, 131), (9, 2, 300)]
)
def test_any_shape_and_strides(matrix, lead, rows, inner, cols):
    shapes = [(*lead, rows, cols), (*lead, rows, inner), (*lead, inner, cols)]
    for flips in itertools.product([False, True], repeat=3):
        x, y, z = map(matrix, shapes, range(3), flips)
        assert_rounded_once(x, y, z)
        assert_rounded_once(None, y, z)


@pytest.mark.parametrize("side", [31, 64, 100])
def test_symmetric_products_have_the_bits_of_others(matrix, side):
    oblong, square = matrix((2, side, 75), 0), matrix((2, side, side), 1)
    symmetric = square + square.mT
    for y, z in ((oblong, oblong.mT), (oblong.mT, oblong), (symmetric, symmetric), (square, square)):
        x = matrix((2, y.shape[1], y.shape[1]), 2)
        assert_rounded_once(x, y, z)
        assert torch.equal(add_product(x, y, z, 2.0, 3.0), add_product(x, y, z.clone(), 2.0, 3.0))


def test_the_stack_and_the_threads_change_no_bit(matrix):
    y, z, threads = matrix((5, 200, 150), 0), matrix((5, 150, 170), 1), torch.get_num_threads()
    expected = torch.stack([add_product(None, *pair, 0.0, 1.0) for pair in zip(y, z, strict=True)])
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            assert torch.equal(add_product(None, y, z, 0.0, 1.0), expected)
    finally:
        torch.set_num_threads(threads)
