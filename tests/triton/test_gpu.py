"""What only a GPU can show. test_equals_c.py and test_graphs.py also run on one where there is one."""

import pytest
import torch

from optdsl.optim import SGD, AdamW, Lamb
from optdsl.testing import check_optimizer
from tests.support.same_bits import assert_same_bits
from tests.support.settings import accepted
from tests.triton.problem import CATALOGUE, find, give_gradients, parameters, random, result, train

pytestmark = pytest.mark.gpu
SHAPES = [(300, 768), (768,), (3, 5, 7)]


def stepped(optimizer, steps=2):
    for step in range(steps):
        give_gradients(optimizer, step)
        optimizer.step()
    return optimizer


def test_triton_is_the_default_and_follows_torch():
    ours = stepped(AdamW(random(SHAPES, 0, device="cuda")), 10)
    theirs = stepped(torch.optim.AdamW(random(SHAPES, 0, device="cuda"), fused=True), 10)
    assert ours.backends_used == {"triton"}
    torch.testing.assert_close(parameters(ours), parameters(theirs))


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor"])
def test_the_contract(name):
    report = check_optimizer(find(name), device="cuda", backend="triton")
    assert report.ok, str(report)


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_step_never_waits(name):
    cls = find(name)
    optimizer = train(cls, accepted(cls, SHAPES), "cuda", max_grad_norm=1.0)
    give_gradients(optimizer, 2)
    optimizer.param_groups[0]["lr"] = torch.tensor(1e-3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.backends_used == {"triton"}


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "CAME"])
def test_reductions_repeat_bit_for_bit(name):
    first, *others = (result(train(find(name), [(4096, 1024), *SHAPES], "cuda")) for _ in range(3))
    assert_same_bits(others, [first, first])


def test_on_a_stream_of_the_users():
    with torch.cuda.stream(torch.cuda.Stream()):
        found = result(train(Lamb, SHAPES, "cuda"))
    assert_same_bits(found, result(train(Lamb, SHAPES, "cuda")))


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_several_devices_in_one_group(other):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = [p.to(device) for p, device in zip(random(SHAPES, 0), (other, "cuda:0", other), strict=True)]
    spread = stepped(Lamb(params, max_grad_norm=1.0))
    assert spread.backends_used == {"triton", "c" if other == "cpu" else "triton"}
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(result(spread), result(train(Lamb, SHAPES, max_grad_norm=1.0)))


def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    param = torch.full((2**31 + 43,), 3.0, dtype=torch.bfloat16, device="cuda")
    param.grad = torch.ones_like(param)
    SGD([param], lr=1.0, backend="triton").step()
    assert [extreme.item() for extreme in param.aminmax()] == [2, 2]
