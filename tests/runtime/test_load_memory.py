"""A load needs no second copy of the state, and is still whole or nothing."""

import copy
import gc
import weakref

import pytest
import torch

from optdsl import optim
from optdsl.runtime.params import state
from tests.support.same_bits import assert_same_bits

STACKS = {
    "eager": lambda params: optim.AdamW(params, backend="eager"),
    "c": lambda params: optim.AdamW(params, backend="c"),
    "8 bits": lambda params: optim.AdamW(params, state_dtype=torch.int8),
    "combined": lambda params: optim.Combined(optim.AdamW(params[:3]), optim.Lion(params[3:])),
}


def stepped(stack, steps):
    params = [torch.ones(64, 64, requires_grad=True) for _ in range(4)]
    optimizer = STACKS[stack](params)
    for step in range(steps):
        for p in params:
            p.grad = torch.full_like(p, 1.0 + step)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("stack", STACKS)
def test_old_state_is_freed_before_its_replacement_is_made(stack, monkeypatch):
    optimizer, saved = stepped(stack, 2), stepped(stack, 3).state_dict()
    storages, sizes, create = weakref.WeakSet(), [], state.create

    def watch(tensors):
        storages.update(tensor.untyped_storage() for tensor in tensors)
        sizes.append(sum(storage.nbytes() for storage in storages))

    def create_and_watch(*arguments):
        watch((created := create(*arguments)).values())
        return created

    watch(tensor for entries in optimizer.state.values() for tensor in entries.values())
    monkeypatch.setattr(state, "create", create_and_watch)
    gc.disable()  # the memory must not wait for a collection
    try:
        optimizer.load_state_dict(saved)
    finally:
        gc.enable()
    assert len(sizes) > 4 and max(sizes) == sizes[0] == sizes[-1]
    assert_same_bits(optimizer.state_dict(), saved)


@pytest.mark.parametrize("stack", STACKS)
def test_an_earlier_state_dict_survives_a_load(stack):
    optimizer = stepped(stack, 2)
    earlier = optimizer.state_dict()
    expected = copy.deepcopy(earlier)
    for saved in (stepped(stack, 3).state_dict(), earlier):
        optimizer.load_state_dict(saved)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same_bits(optimizer.state_dict(), expected)


@pytest.mark.parametrize("stack", ["c", "combined"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_failure_while_copying_is_not_passed_over(stack, steps, monkeypatch):
    optimizer, saved, convert = stepped(stack, steps), stepped(stack, 3).state_dict(), state.convert
    last = optimizer.param_groups[-1]["params"][-1]

    def fail_at_the_last(member, *arguments):
        if member.param is last:
            raise MemoryError("no room")
        return convert(member, *arguments)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(state, "convert", fail_at_the_last)
        optimizer.load_state_dict(saved)
    if steps or stack == "combined":
        with pytest.raises(RuntimeError, match="failed half-way"):
            optimizer.step()
    else:
        assert_same_bits(optimizer.state_dict(), stepped(stack, 0).state_dict())
    optimizer.load_state_dict(saved)
    assert_same_bits(optimizer.state_dict(), saved)
