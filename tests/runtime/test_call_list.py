"""A steady step runs a list that was bound once, in memory that it took before its first store."""

import cProfile
import pstats
from unittest import mock

import pytest
import torch

from optdsl import optim
from optdsl.runtime.backend.scratch import Scratch
from optdsl.runtime.backend.stages import CallList
from optdsl.runtime.step import prepared, waves
from optdsl.runtime.step.changes import TensorChanges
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
    optimizer, twin, allocate = stack(), stack(), Scratch.allocate
    twin.step()  # runs the self-checks
    for each in (optimizer, twin) * steps:
        each.step()
    before = everything(optimizer)

    def without_room(scratch):
        allocate(scratch)
        if scratch._buffers:
            raise torch.OutOfMemoryError

    with mock.patch.object(Scratch, "allocate", without_room), pytest.raises(torch.OutOfMemoryError):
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


def two_members(limit):
    return optim.Combined(optim.Lion(with_gradients((4, 6))), optim.AdamW(with_gradients((3, 7))), max_grad_norm=limit)


@pytest.mark.parametrize("limit", [None, 1.0])
def test_combined_checks_each_member_once_and_then_runs_their_lists(limit, monkeypatch):
    optimizer, events = two_members(limit), []
    optimizer.step()
    for cls, name in (TensorChanges, "look"), (CallList, "run"):
        inner = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *given, inner=inner, name=name: events.append(name) or inner(*given))
    optimizer.step()
    assert events == ["look", "look", "run", "run"]


def in_a_hook_of_the_first(first, second, action):
    first.register_step_post_hook(lambda *_: action())


def in_its_own_hook(first, second, action):
    second.register_step_pre_hook(lambda *_: action())


def in_a_wrapped_step(first, second, action):
    step = second.step
    second.step = lambda: action() or step()


def in_a_subclass(first, second, action):
    class Meddling(type(first)):
        def step(self):
            super().step()
            action()

    first.__class__ = Meddling


@pytest.mark.parametrize("limit", [None, float("inf")])
@pytest.mark.parametrize("place", [in_a_hook_of_the_first, in_its_own_hook, in_a_wrapped_step, in_a_subclass])
def test_a_member_sees_what_other_code_has_changed_since_it_was_checked(place, limit):
    def meddle(member):
        (param,) = member.param_groups[0]["params"]
        param.data, param.grad, member.param_groups[0]["lr"] = param.data.clone(), -param.grad, 0.5

    optimizer, twin = two_members(limit), two_members(None)
    optimizer.step()
    twin.step()
    place(*optimizer.optimizers, lambda: meddle(optimizer.optimizers[1]))
    meddle(twin.optimizers[1])
    optimizer.step()
    twin.step()
    assert_same_bits(everything(optimizer), everything(twin))


@pytest.mark.parametrize("limit", [None, float("inf")])
def test_a_member_steps_at_the_rate_that_an_earlier_one_has_just_learnt(limit):
    rate, weight = torch.tensor(0.25), torch.zeros(2)
    rate.grad, weight.grad = torch.tensor(-1.0), torch.ones(2)
    optimizer = optim.Combined(optim.SGD([rate], lr=0.5), optim.SGD([weight], lr=rate), max_grad_norm=limit)
    optimizer.step()
    optimizer.step()
    assert weight.tolist() == [-0.75 - 1.25] * 2


@pytest.mark.parametrize("limit", [None, 1.0])
def test_the_first_members_own_code_may_supply_what_it_needs(limit):
    class WithItsOwnLoss(optim.MomoAdam):
        def step(self, closure=None, *, loss=None):
            super().step(loss=2.0)

    asleep = optim.AdamWScheduleFree(with_gradients((2, 2)))
    asleep.register_step_pre_hook(lambda optimizer, *_: optimizer.train())
    asleep.eval()
    for first in asleep, WithItsOwnLoss(with_gradients((2, 2))):
        optim.Combined(first, optim.AdamW(with_gradients((2, 2))), max_grad_norm=limit).step()
        assert [entries["step"] for entries in first.state.values()] == [1]
