"""Many threads, many elements and many steps."""

import gc
import os
import sys
import weakref

import pytest
import torch

from optdsl import optim
from tests.runtime.helpers import make_params
from tests.support.same_bits import assert_same_bits


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("Lamb", torch.float32, {"max_grad_norm": 1.0}),
        ("Adafactor", torch.float32, {}),
        ("Prodigy", torch.float32, {}),
        ("AdamW", torch.bfloat16, {"rounding": "kahan", "state_dtype": torch.int8}),
    ],
)
def test_the_bits_do_not_depend_on_the_number_of_threads(set_threads, name, dtype, options):
    def result(threads):
        params = make_params([(701, 523), (40_001,), (3, 129, 67), (5,)], dtype)
        optimizer = getattr(optim, name)(params, backend="c", **options)
        set_threads(threads)
        for _ in range(3):
            optimizer.step()
        set_threads(1)
        return [params, optimizer.state_dict()]

    expected = result(1)
    for threads in (2, 5):
        assert_same_bits(result(threads), expected)


@pytest.mark.skipif(not os.environ.get("OPTDSL_TEST_ALL"), reason="needs 9 GB of memory: set OPTDSL_TEST_ALL=1")
@pytest.mark.parametrize("name", ["SGD", "Lars"])
def test_more_elements_than_an_int32_counts(name):
    count = 2**31 + 1001
    param = torch.ones(count, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.zeros_like(param)
    moved = [0, 2**31 - 1, 2**31, count - 1]
    param.grad[moved] = 0.5  # a norm of 1
    # Lars multiplies the rate by the norm of all the weights.
    optimizer = getattr(optim, name)([param], lr=1.0 if name == "SGD" else count**-0.5, backend="c")
    optimizer.step()
    assert param[moved].tolist() == [0.5] * 4
    assert sum(int((part != 1).sum()) for part in param.detach().split(2**24)) == 4


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_ten_thousand_steps_leave_memory_flat_and_a_dropped_optimizer_frees_its_state(no_collector):
    params = make_params()
    optimizer = optim.Lamb(params, max_grad_norm=1.0)

    def objects_after(steps):
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            params[0].grad = params[0].grad.clone()
            # Each change of the parameters that have gradients makes new tables.
            params[1].grad = None if step % 25 == 24 else torch.ones_like(params[1])
            optimizer.step()
        return sys.getallocatedblocks()

    for _ in range(1400):  # Python's free lists take this long to fill
        params[1].grad = None if params[1].grad is not None else torch.ones_like(params[1])
        optimizer.step()
    before = objects_after(100)
    assert objects_after(10_000) - before < 200  # of 800 new tables
    assert optimizer.backends_used == {"c"}
    references = [weakref.ref(item) for item in (optimizer, *optimizer.state[params[0]].values())]
    optimizer = None
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("backend", ["c", "eager"])
def test_what_the_user_drops_between_steps_is_freed(no_collector, backend):
    params = make_params()
    optimizer = optim.Lion(params, backend=backend)
    optimizer.step()
    optimizer.step()
    references = [weakref.ref(params[0].grad), weakref.ref(optimizer.state[params[0]]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [reference() for reference in references] == [None, None]
