"""Our AdamW and SGD beside torch's, under every scheduler and under GradScaler."""

import copy
import inspect
import math

import pytest
import torch

from optdsl import optim
from optdsl.runtime.c.library import _compiled
from optdsl.testing._company import every_scheduler
from tests.runtime.helpers import make_params
from tests.support.same_bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error")
SCHEDULERS = every_scheduler(0.05, has_momentum=True)
RULES = {"AdamW": {"lr": 0.05}, "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}}


def test_the_list_has_every_scheduler_of_torch():
    classes = dict(inspect.getmembers(torch.optim.lr_scheduler, inspect.isclass))
    base = torch.optim.lr_scheduler.LRScheduler
    assert {name for name, cls in classes.items() if base in cls.__mro__[1:] and name[0] != "_"} <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_steers_ours_as_it_does_torchs_and_loads_no_other_kernel(name, make):
    def train(library):
        params = make_params()
        optimizer = getattr(library, name)(params, **RULES[name])
        scheduler, seen = make(optimizer), set()
        for _ in range(8):
            optimizer.step()
            seen.add(_compiled.cache_info().misses)
            scheduler.step(*[1.0] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
        assert len(seen) == 1 and getattr(optimizer, "backends_used", {"c"}) == {"c"}
        return params

    torch.testing.assert_close(train(optim), train(torch.optim))


def scaled_step(scaler, optimizer, params, overflow, unscale_first=False):
    optimizer.zero_grad()
    loss = sum(param.sin().square().sum() for param in params)
    scaler.scale(loss * (math.inf if overflow else 1)).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 0.5)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("backend", ["c", "eager"])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(name, backend, fused, unscale_first):
    def train(library, **options):
        params, scaler = make_params(), torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)
        optimizer = getattr(library, name)(params, **RULES[name], **options)
        for overflow in (True, False, False, True, True, False, False):
            scaled_step(scaler, optimizer, params, overflow, unscale_first)
        return optimizer, params, scaler.get_scale()

    ours, *found = train(optim, backend=backend, fused=fused)
    torch.testing.assert_close(found, list(train(torch.optim)[1:]))
    assert [state["step"] for state in ours.state.values()] == [4, 4]
    assert getattr(ours, "_step_supports_amp_scaling", False) == bool(fused)


@pytest.mark.parametrize("backend", ["c", "eager"])
def test_a_fused_step_leaves_gradients_scaled_and_a_skipped_one_changes_nothing(backend):
    params, scaler = make_params(), torch.amp.GradScaler("cpu", init_scale=256.0)
    optimizer = optim.AdamW(params, fused=True, backend=backend)
    scaled_step(scaler, optimizer, params, overflow=False)
    torch.testing.assert_close(params[0].grad, 256 * (2 * make_params()[0]).sin())
    before = copy.deepcopy([params, optimizer.state_dict()])
    scaled_step(scaler, optimizer, params, overflow=True)
    assert_same_bits([params, optimizer.state_dict()], before)
