"""torch's step hooks and its profiler see a step, although an unwatched step goes around both."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from optdsl.optim import Lion
from tests.runtime.helpers import make_params

REGISTERS = {
    "pre": Lion.register_step_pre_hook,
    "post": Lion.register_step_post_hook,
    "global pre": lambda _, hook: register_optimizer_step_pre_hook(hook),
    "global post": lambda _, hook: register_optimizer_step_post_hook(hook),
}


@pytest.mark.parametrize("kind", REGISTERS)
def test_a_hook_runs_once_in_each_step_while_it_is_registered(kind):
    optimizer, counts = Lion(params := make_params()), []
    optimizer.step()
    with REGISTERS[kind](optimizer, lambda *_: counts.append(optimizer.state[params[0]]["step"].item())):
        assert optimizer.step(lambda: 7) == 7
    optimizer.step()
    assert counts == [1 if "pre" in kind else 2]


def test_a_hook_that_the_closure_registers_runs_after_that_step():
    optimizer, calls = Lion(make_params()), []
    optimizer.step(lambda: optimizer.register_step_post_hook(lambda *_: calls.append(1)))
    assert calls == [1]


def test_the_profiler_has_torchs_range():
    optimizer = Lion(make_params())
    optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("Optimizer.step#Lion.step") == 1


def test_a_hook_that_is_registered_after_compiling_runs():
    optimizer, calls = Lion(make_params()), []
    step = torch.compile(optimizer.step, backend="eager")
    step()
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    step()
    assert calls == [1]
