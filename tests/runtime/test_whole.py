"""A step, a further method and a load happen whole or not at all, and a failure half-way is never passed over."""

import copy
import faulthandler
import pickle
import signal
import sys
import threading

import pytest
import torch

from optdsl import optim
from optdsl.runtime.backend import torch_code
from tests.support.launches import intercept_launches
from tests.support.same_bits import assert_same_bits

MOMENTS = 40  # of each action, at which it is interrupted


def two_groups(cls, params, **options):
    return cls([{"params": params[:1]}, {"params": params[1:], "lr": 0.05}], lr=0.1, **options)


STACKS = {
    "schedule-free": lambda p: two_groups(optim.AdamWScheduleFree, p),
    "eager": lambda p: two_groups(optim.AdamWScheduleFree, p, backend="eager"),
    "shared state": lambda p: two_groups(optim.Prodigy, p, max_grad_norm=1.0),
    "scout": lambda p: optim.Scout(two_groups(optim.AdamW, p), 0.1, 3),
    "combined": lambda p: optim.Combined(
        optim.Lookahead(optim.Lion(p[:1]), 0.5, 3), optim.AdamW(p[1:]), max_grad_norm=1
    ),
}


def make(stack, steps):
    # Two dtypes, and so two buckets.
    params = [torch.ones(2, 4, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64)]
    optimizer = stack(params)
    for param in params:
        param.grad = torch.linspace(-1, 2, 8, dtype=param.dtype).view(2, 4)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def everything(optimizer):
    return copy.deepcopy([[group["params"] for group in optimizer.param_groups], optimizer.state_dict()])


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with the signal ignored."""
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, former)


def interrupted(action, at, number=signal.SIGINT):
    """Run `action`, with a signal at its `at`-th call of a function or return from one. Returns how many it had."""
    events = 0

    def count(frame, event, argument):
        nonlocal events
        if event in ("call", "c_return"):
            events += 1
            if events == at:
                signal.raise_signal(number)

    # Python itself drops an exception that strikes while it finalises an object, such as a generator.
    hook, sys.unraisablehook = sys.unraisablehook, (dropped := []).append
    try:
        sys.setprofile(count)
        action()
    except KeyboardInterrupt:
        return None
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return None if any(each.exc_type is KeyboardInterrupt for each in dropped) else events


def assert_whole_or_nothing(stack, steps, act):
    def outcome(at):
        optimizer = make(stack, steps)
        events = at is not None and interrupted(lambda: act(optimizer), at)
        at_once = everything(optimizer)
        getattr(optimizer, "train", lambda: None)()
        optimizer.step()
        optimizer.step()
        return [at_once, everything(optimizer)], events

    outcome(-1)  # the first run compiles
    (nothing, _), (whole, events) = outcome(None), outcome(-1)
    seen = set()
    # The stores are a short stretch at the end, which an even sample may miss.
    for at in (*range(1, events - 3, 1 + events // MOMENTS), events - 40, events - 20):
        found, finished = outcome(at)
        assert finished is None or at > finished, "the interrupt was lost"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        try:
            assert_same_bits(found, nothing)
            seen.add("nothing")
        except AssertionError:
            assert_same_bits(found, whole, f"at {at}")
            seen.add("whole")
    assert seen == {"nothing", "whole"}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_an_interrupted_step(stack, steps):
    assert_whole_or_nothing(stack, steps, lambda optimizer: optimizer.step())


@pytest.mark.parametrize(("name", "steps"), [("schedule-free", 0), ("combined", 0), ("scout", 2)])
def test_an_interrupted_step_leaves_gradients_on(name, steps):
    """Ctrl-C strikes at each moment inside one of torch's context managers for grad mode."""
    files = []

    def note(frame, event, argument):
        if event in ("call", "c_return"):
            files.append(frame.f_code.co_filename)

    make(STACKS[name], steps + 1)  # the first run compiles
    step = make(STACKS[name], steps).step
    sys.setprofile(note)
    step()
    sys.setprofile(None)
    moments = [at for at, file in enumerate(files, 1) if file == torch.autograd.grad_mode.__file__]
    assert moments
    for at in moments:
        with torch.enable_grad():
            interrupted(make(STACKS[name], steps).step, at)
            assert torch.is_grad_enabled(), at


@pytest.mark.parametrize("name", ["schedule-free", "eager"])
def test_an_interrupted_eval(name):
    assert_whole_or_nothing(STACKS[name], 2, lambda optimizer: optimizer.eval())


@pytest.mark.parametrize("name", ["scout", "combined"])
def test_an_interrupted_load(name):
    saved = make(STACKS[name], 4).state_dict()
    assert_whole_or_nothing(STACKS[name], 2, lambda optimizer: optimizer.load_state_dict(saved))


def test_a_handler_that_saves_on_sigterm_gets_a_whole_step():
    saved, stack = [], STACKS["scout"]
    nothing, whole = everything(make(stack, 2)), everything(make(stack, 3))
    events = interrupted(make(stack, 2).step, -1)
    former = signal.signal(signal.SIGTERM, lambda *_: saved.append(everything(optimizer)))
    try:
        for at in (1, events - 60):
            optimizer = make(stack, 2)
            interrupted(optimizer.step, at, signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, former)
    assert_same_bits(saved, [nothing, whole])


def test_ctrl_c_does_not_swallow_a_later_signal(monkeypatch):
    def launch_after_both(runner, launch):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
        launch()

    optimizer, saved = make(optim.Lion, 1), []
    former = signal.signal(signal.SIGTERM, lambda *_: saved.append(everything(optimizer)))
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            intercept_launches(patch, launch_after_both)
            optimizer._forget()  # so that the step binds its launches again
            optimizer.step()
    finally:
        signal.signal(signal.SIGTERM, former)
    assert_same_bits(saved, [everything(make(optim.Lion, 2))])


def test_ctrl_c_in_a_wrappers_closure_is_not_put_off():
    optimizer = make(STACKS["scout"], 1)
    before = everything(optimizer)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(lambda: signal.raise_signal(signal.SIGINT))
    assert_same_bits(everything(optimizer), before)


def test_a_step_in_another_thread_leaves_signals_alone():
    optimizer = make(STACKS["scout"], 2)
    (thread := threading.Thread(target=optimizer.step)).start()
    thread.join()
    assert_same_bits(everything(optimizer), everything(make(STACKS["scout"], 3)))


@pytest.mark.parametrize("name", ["schedule-free", "scout", "combined"])
def test_a_failure_after_the_first_store_is_refused_until_a_load(name, monkeypatch):
    failing = []

    def fail_in_float64(runner, launch):
        if runner.dtype in failing:
            raise MemoryError("no room")
        launch()

    intercept_launches(monkeypatch, fail_in_float64)
    optimizer = make(STACKS[name], 2)
    weights, saved = everything(optimizer)
    failing.append(torch.float64)
    with pytest.raises(MemoryError):
        optimizer.step()
    failing.clear()
    for action in (optimizer.step, optimizer.state_dict, lambda: pickle.dumps(optimizer)):
        with pytest.raises(RuntimeError, match=r"failed half-way \(MemoryError: no room\).* from a checkpoint"):
            action()
    with pytest.raises(ValueError, match="state"):
        optimizer.load_state_dict({})
    with pytest.raises(RuntimeError, match="failed half-way"):
        optimizer.step()

    optimizer.load_state_dict(saved)
    for group, values in zip(optimizer.param_groups, weights, strict=True):
        group["params"][0].data.copy_(values[0].detach())
    optimizer.step()
    assert_same_bits(everything(optimizer), everything(make(STACKS[name], 3)))


@pytest.mark.parametrize("steps", [0, 2])
def test_a_failure_in_the_second_buckets_products_changes_nothing(steps, monkeypatch):
    def stack(params):
        return two_groups(optim.Dion, params, seed=0)

    make(stack, 1)  # so that the kernels have had their self-check
    optimizer, run_on_whole = make(stack, steps), torch_code.run
    before = everything(optimizer)

    def fail_in_float64(method, code, member, *others):
        if member.dtype is torch.float64:
            raise MemoryError
        return run_on_whole(method, code, member, *others)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(torch_code, "run", fail_in_float64)
        optimizer.step()
    assert_same_bits(everything(optimizer), before)
    optimizer.step()
    assert_same_bits(everything(optimizer), everything(make(stack, steps + 1)))


def test_a_later_wrappers_refusal_comes_before_the_first_member_steps():
    optimizer = make(lambda p: optim.Combined(optim.AdamW(p[:1]), optim.Lookahead(optim.AdamW(p[1:]))), 2)
    before = everything(optimizer)
    with optimizer.optimizers[1].slow_weights(), pytest.raises(RuntimeError, match="inside slow_weights"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


def test_a_handler_that_c_code_installed_survives_a_step(tmp_path):
    former = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (tmp_path / "trace").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            make(STACKS["eager"], 1)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, former)
    assert "most recent call first" in (tmp_path / "trace").read_text()


def test_a_closure_that_steps_another_optimizer_and_fails_tears_nothing():
    optimizer, other = make(STACKS["scout"], 1), make(STACKS["eager"], 1)
    before = everything(optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: (other.step(), 1 / 0))
    assert_same_bits(everything(optimizer), before)


def test_an_interrupted_eval_of_several_members():
    def stack(params):
        return optim.Combined(*(optim.AdamWScheduleFree([param], 0.1) for param in params))

    assert_whole_or_nothing(stack, 2, lambda optimizer: optimizer.eval())
