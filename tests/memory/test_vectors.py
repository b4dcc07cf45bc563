"""`narrow_vectors`: 8-bit state for flat buffers."""

import pytest
import torch

from optdsl.optim import Adafactor, AdamP, AdamW, Lamb
from optdsl.runtime.backend.tables import Tiling, tiling_start
from tests.support.same_bits import assert_same_bits
from tests.triton.problem import DEVICES, misaligned, result, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NARROW = {"state_dtype": torch.int8, "narrow_vectors": True}
# Whole tiles; a short row after whole tiles, aligned and not; a part of a tile; and others in the same launch.
SHAPES = [(16384,), (16384 + 8,), (4096 + 3,), (5000,), (17, 272), (100,)]


def stepped(cls, shape, steps=1, **options):
    param = torch.zeros(shape, requires_grad=True)
    optimizer = cls([param], **options)
    for step in range(steps):
        param.grad = 1 + torch.randn(param.numel(), generator=torch.Generator().manual_seed(step)).view(shape)
        optimizer.step()
    return param, optimizer


def test_a_flat_buffer_takes_two_bytes_and_many_blocks():
    param, optimizer = stepped(AdamW, (2**20 + 5,), backend="c", **NARROW)
    assert optimizer.backends_used == {"c"}
    assert sum(value.nbytes for value in optimizer.state[param].values()) < 2.04 * param.numel()
    (prepared,) = optimizer._steppers["step"]._prepared.bound.running
    assert prepared.runner.tables.geometry[tiling_start("elements") + Tiling._fields.index("blocks")] == 65


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_a_vector_has_the_bits_of_a_matrix_with_one_row(backend):
    runs = [stepped(AdamW, shape, 3, backend=backend, **NARROW) for shape in [(40_003,), (1, 40_003)]]
    vector, row = ({key: value.flatten() for key, value in result(optimizer).items()} for _, optimizer in runs)
    assert_same_bits(vector, row)


@pytest.mark.parametrize("place", [torch.clone, misaligned])
@pytest.mark.parametrize("device", DEVICES)
def test_triton_has_the_bits_of_c(device, place):
    ours, theirs = (result(train(AdamW, SHAPES, each, place=place, **NARROW)) for each in (device, None))
    assert_same_bits(ours, theirs)
    assert sum(value.dtype is torch.int8 for value in ours.values()) == 5


@pytest.mark.parametrize("cls", [Lamb, Adafactor])
@pytest.mark.parametrize("device", DEVICES)
def test_reductions_count_each_element_once(device, cls):
    """A first step reads no code, so its weights are those of float32 state."""
    expected = train(cls, SHAPES, steps=1, lr=0.1, max_grad_norm=1.0)
    for each in (device, None):
        found = train(cls, SHAPES, each, steps=1, lr=0.1, max_grad_norm=1.0, **NARROW)
        torch.testing.assert_close(found.grad_norm.cpu(), expected.grad_norm, rtol=1e-6, atol=0)
        for ours, theirs in zip(*(o.param_groups[0]["params"] for o in (found, expected)), strict=True):
            torch.testing.assert_close(ours.cpu(), theirs)


def test_a_long_vector_without_the_option_is_pointed_out():
    with pytest.warns(UserWarning, match=r"shape \(1000000,\).*narrow_vectors=True") as caught:
        param, optimizer = stepped(AdamW, (10**6,), 2, state_dtype=torch.int8, backend="eager")
    assert len(caught) == 1 and optimizer.state[param]["exp_avg"].dtype is torch.float32
    stepped(AdamW, (10**6,), backend="eager")
    stepped(AdamP, (10**6,), state_dtype=torch.int8, backend="eager")  # to which a vector is rows of one element


def test_only_the_groups_that_set_it_have_the_key():
    groups = [{"params": [torch.zeros(5000)], "narrow_vectors": True}, {"params": [torch.zeros(5000)]}]
    optimizer = AdamW(groups, state_dtype=torch.int8, narrow_vectors=False, backend="eager")
    for group in groups:
        group["params"][0].grad = torch.ones(5000)
    optimizer.step()
    saved = optimizer.state_dict()
    assert ["narrow_vectors" in group for group in saved["param_groups"]] == [True, False]
    assert ["exp_avg_int8" in entries for entries in saved["state"].values()] == [True, False]
    with pytest.raises(ValueError, match="narrow_vectors='no'"):
        AdamW([torch.zeros(1)], narrow_vectors="no")


@pytest.mark.parametrize("is_narrow", [False, True])
def test_a_load_converts_the_state_and_leaves_the_option(is_narrow):
    _, source = stepped(AdamW, (5000,), state_dtype=torch.int8, narrow_vectors=not is_narrow)
    param, receiver = stepped(AdamW, (5000,), 0, state_dtype=torch.int8, narrow_vectors=is_narrow)
    receiver.load_state_dict(source.state_dict())
    assert receiver.param_groups[0].get("narrow_vectors", False) == is_narrow
    assert ("exp_avg_int8" in receiver.state[param]) == is_narrow
    plain, exact = stepped(AdamW, (5000,))
    expected = exact.state[plain]["exp_avg"].clone()
    exact.load_state_dict(receiver.state_dict())
    torch.testing.assert_close(exact.state[plain]["exp_avg"], expected, rtol=1 / 8, atol=1e-5)  # one step of the code
