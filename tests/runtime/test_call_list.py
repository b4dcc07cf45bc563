"""A steady step runs a list that was bound once, in memory that it took before its first store."""

import cProfile
import pstats
from unittest import mock

import pytest
import torch

from optdsl import optim
from optdsl.runtime.backend.scratch import Scratch
from optdsl.runtime.step import prepared, waves
from tests.runtime.test_whole import everything
from tests.support.same_bits import assert_same_bits


def calls_of_a_steady_step(optimizer):
    """With a new rate, and gradients at new addresses."""
    params, former = optimizer.param_groups[0]["params"], []
    for step in range(1, 4):
        former += [param.grad for param in params]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.param_groups[0]["lr"] = 0.1 / step
        (profile := cProfile.Profile()).runcall(optimizer.step)
    return pstats.Stats(profile).total_calls


def test_the_calls_of_a_step_are_few_and_do_not_grow_with_the_tensors():
    few, many = (
        calls_of_a_steady_step(optim.AdamW([torch.ones(4, 4) for _ in range(count)], backend="c")) for count in (2, 200)
    )
    assert few == many <= 150


def with_gradients(*shapes, dtype=torch.float32):
    params = [torch.linspace(1, 2, rows * cols, dtype=dtype).view(rows, cols) for rows, cols in shapes]
    for param in params:
        param.grad = param.cos()
    return params


def test_a_steady_step_binds_nothing(monkeypatch):
    optimizer = optim.Muon(with_gradients((4, 6), (6, 4)), backend="c", max_grad_norm=1.0)
    optimizer.step()
    monkeypatch.setattr(prepared, "BoundStep", None)
    optimizer.step()


def test_state_is_found_after_its_entries_have_changed_places():
    ours, theirs = (optim.AdamW(with_gradients((2, 2), (2, 2), (2, 2))) for _ in range(2))
    for step in range(4):
        for optimizer in ours, theirs:
            optimizer.param_groups[0]["params"][0].grad.add_(1)
            optimizer.step()
        first = ours.param_groups[0]["params"][step % 3]
        ours.state[first] = ours.state.pop(first)
    assert_same_bits(everything(ours), everything(theirs))


STACKS = {
    "buckets": lambda: optim.Adafactor(with_gradients((4, 6)) + with_gradients((4, 6), dtype=torch.float64)),
    "waves": lambda: optim.Muon(with_gradients((4, 6), (5, 5), (6, 4))),
    "combined": lambda: optim.Combined(optim.Lion(with_gradients((4, 6))), optim.Muon(with_gradients((4, 6)))),
    "clipped": lambda: optim.Combined(
        optim.Muon(with_gradients((4, 6))), optim.Adafactor(with_gradients((4, 6))), max_grad_norm=1.0
    ),
}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_running_out_of_memory_for_scratch_changes_nothing(stack, steps, monkeypatch):
    monkeypatch.setattr(waves, "WAVE_ELEMENTS", 30)
    optimizer, twin, take = stack(), stack(), Scratch.take
    twin.step()  # runs the self-checks
    for each in (optimizer, twin) * steps:
        each.step()
    before = everything(optimizer)

    def without_room(scratch):
        take(scratch)
        if scratch._buffers:
            raise torch.OutOfMemoryError

    with mock.patch.object(Scratch, "take", without_room), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)
    optimizer.step()
    assert_same_bits(everything(optimizer), everything(twin))


def test_no_room_for_a_later_members_state_changes_nothing():
    optimizer = optim.Combined(optim.SGD(with_gradients((4, 6)), lr=0.1), optim.AdamW(with_gradients((3, 7))))
    optimizer.explain()  # runs the self-checks
    before, zeros_like = everything(optimizer), torch.zeros_like

    def without_room(tensor, **keywords):
        if tensor.shape == (3, 7):
            raise torch.OutOfMemoryError
        return zeros_like(tensor, **keywords)

    with mock.patch("torch.zeros_like", without_room), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("refuses", [False, True])
def test_scratch_is_free_between_steps(refuses):
    muon = optim.Muon(with_gradients((4, 6)))
    optimizer = optim.Combined(first := optim.Lion(with_gradients((4, 6))), muon)
    optimizer.step()
    if refuses:
        first.param_groups[0]["lr"] = "high"
        with pytest.raises(ValueError, match="lr"):
            optimizer.step()
    assert [buffer.nbytes() for buffer, _ in muon._steppers["step"]._prepared.bound.scratch._buffers] == [0]
