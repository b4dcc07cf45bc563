"""OneCycleScheduler."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adagrad, AdamW
from torch.optim.lr_scheduler import ExponentialLR, LinearLR, OneCycleLR, SequentialLR

from optdsl.optim import SAM
from optdsl.optim.combined import Combined
from optdsl.optim.lr_scheduler import OneCycleScheduler
from optdsl.optim.wrapper import Lookahead
from tests.wrappers.helpers import golden, make_params, through_file

pytestmark = pytest.mark.filterwarnings("error")


def sgd(lr=1.0):
    return SGD(make_params(), lr=lr, momentum=0.5)


def trace(scheduler, steps, group=0):
    """A group's learning rates and momenta: now, and after each of `steps` steps."""
    lrs, momenta = [], []
    for step in range(steps + 1):
        if step:
            scheduler.optimizer.step()
            scheduler.step()
        values = scheduler.optimizer.param_groups[group]
        assert scheduler.get_last_lr()[group] == values["lr"]
        lrs.append(float(values["lr"]))
        momenta.append(float(values["betas"][0] if "betas" in values else values.get("momentum", 0)))
    return lrs, momenta


@pytest.mark.parametrize("case", golden("OneCycleScheduler")["cases"])
def test_matches_holocron(case):
    scheduler = OneCycleScheduler(SGD(make_params(), **case["base"]), **case["kwargs"])
    assert trace(scheduler, len(case["lr"]) - 1)[0] == pytest.approx(case["lr"], rel=1e-9)


@pytest.mark.parametrize("phases", list(itertools.product(["linear", "cosine"], repeat=2)))
@pytest.mark.parametrize("make", [sgd, lambda: AdamW(make_params(), lr=1.0), lambda: Lookahead(sgd())])
def test_each_phase_matches_torchs_one_cycle(phases, make):
    def torchs(phase):
        settings = {"div_factor": 5, "final_div_factor": 1e4, "base_momentum": 0.8, "max_momentum": 0.9}
        # torch counts both ends of the cycle, so its step 6 of 21 is our 6 of 20.
        return trace(OneCycleLR(sgd(), 1.0, 21, pct_start=7 / 21, anneal_strategy=phase, **settings), 20)

    rise, fall = (torchs({"cosine": "cos"}.get(phase, phase)) for phase in phases)
    for ours, rising, falling in zip(trace(OneCycleScheduler(make(), 20, phases=phases), 23), rise, fall, strict=True):
        assert ours == pytest.approx(rising[:6] + falling[6:] + falling[-1:] * 3)


def test_the_peak_may_be_at_either_end():
    settings = {"phases": ["linear", "linear"], "base_ratio": 0.5, "final_ratio": 0}
    assert trace(OneCycleScheduler(sgd(), 2, warmup_ratio=0, **settings), 3)[0] == [1, 0.5, 0, 0]
    assert trace(OneCycleScheduler(sgd(), 2, warmup_ratio=1, **settings), 3)[0] == [0.5, 0.75, 1, 1]


def test_each_group_has_its_own_values_and_its_own_kind_of_momentum():
    a, b, c, _ = make_params()
    optimizer = Combined(SGD([a]), AdamW([b], betas=(0.5, 0.75)), Adagrad([c]))
    scheduler = OneCycleScheduler(optimizer, 10, np.array([1, 2, 3]), base_momentum=[0.25, 0.5, 0], max_momentum=0.75)
    trace(scheduler, 3)
    first, second, third = optimizer.param_groups
    assert scheduler.get_last_lr() == [1, 2, 3]
    assert (first["momentum"], second["betas"], "momentum" in third) == (0.25, (0.5, 0.75), False)


def test_momentum_can_be_left_alone():
    assert trace(OneCycleScheduler(sgd(), 4, cycle_momentum=False), 4)[1] == [0.5] * 5


def test_a_group_that_is_added_joins_the_cycle():
    scheduler = OneCycleScheduler(sgd(), 10)
    trace(scheduler, 2)
    scheduler.optimizer.add_param_group({"params": make_params(), "lr": 4})
    scheduler.step()
    assert scheduler.get_last_lr() == [1, 4]


def test_tensors_are_filled_in_place():
    lr, beta = torch.tensor(1.0), torch.tensor(0.5)
    optimizer = AdamW(make_params(), lr=lr, betas=(beta, torch.tensor(0.99)))
    scheduler = OneCycleScheduler(optimizer, 10)
    expected = trace(OneCycleScheduler(sgd(), 10), 5)
    np.testing.assert_allclose(trace(scheduler, 5), expected, rtol=1e-6)
    scheduler.load_state_dict(json.loads(json.dumps(scheduler.state_dict())))
    assert optimizer.param_groups[0]["lr"] is lr
    assert optimizer.param_groups[0]["betas"][0] is beta


def sequence(optimizer):
    parts = [LinearLR(optimizer, 0.5, total_iters=3), OneCycleScheduler(optimizer, 6), ExponentialLR(optimizer, 0.5)]
    return SequentialLR(optimizer, parts, [3, 10])


def test_inside_sequential_lr():
    lrs, momenta = trace(sequence(sgd()), 12)
    assert lrs[:3] == pytest.approx([3 / 6, 4 / 6, 5 / 6])
    assert (lrs[3:10], momenta[3:10]) == trace(OneCycleScheduler(sgd(), 6), 6)
    assert lrs[10:] == [1, 0.5, 0.25]


@pytest.mark.parametrize("schedule", [lambda optimizer: OneCycleScheduler(optimizer, 12), sequence])
@pytest.mark.parametrize("stop", [0, 2, 5, 11])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_resumes_from_state_dict(schedule, stop, optimizer_first):
    scheduler, optimizer = schedule(sgd()), sgd(lr=7)
    trace(scheduler, stop)
    if optimizer_first:
        optimizer.load_state_dict(scheduler.optimizer.state_dict())
    resumed = schedule(optimizer)
    resumed.load_state_dict(through_file(scheduler.state_dict()))
    if not optimizer_first:
        optimizer.load_state_dict(scheduler.optimizer.state_dict())
    assert trace(resumed, 8) == trace(scheduler, 8)


@pytest.mark.parametrize("load_optimizer", [False, True])
def test_resumes_from_last_epoch(load_optimizer):
    scheduler, optimizer = OneCycleScheduler(sgd(), 12), sgd()
    trace(scheduler, 5)
    if load_optimizer:
        optimizer.load_state_dict(scheduler.optimizer.state_dict())
    assert trace(OneCycleScheduler(optimizer, 12, last_epoch=4), 8) == trace(scheduler, 8)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(format="OneCycleScheduler/2"), "OneCycleScheduler/2"),
        (lambda saved: saved.pop("momenta"), "lacks 'momenta'"),
        (lambda saved: saved["lrs"].append(1.0), "'lrs' has 2 values"),
    ],
)
def test_a_refused_load_changes_nothing(damage, message):
    scheduler, saved = OneCycleScheduler(sgd(), 12), OneCycleScheduler(sgd(lr=3), 5).state_dict()
    damage(saved)
    with pytest.raises(ValueError, match=message):
        scheduler.load_state_dict(saved)
    assert trace(scheduler, 8) == trace(OneCycleScheduler(sgd(), 12), 8)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("total_size", 0),
        ("total_size", "10"),
        ("max_lr", -1),
        ("max_lr", "1e-3"),
        ("max_lr", [0.1, 0.2]),
        ("warmup_ratio", 1.5),
        ("phases", ("linear", "cubic")),
        ("phases", ("linear",)),
        ("phases", "linear"),
        ("base_ratio", -0.1),
        ("final_ratio", 2),
        ("base_momentum", [0.8, 0.8]),
        ("max_momentum", float("nan")),
        ("last_epoch", -2),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(name, value):
    optimizer = sgd()
    with pytest.raises(ValueError, match=name):
        OneCycleScheduler(optimizer, **{"total_size": 10, name: value})
    assert optimizer.state_dict() == sgd().state_dict()


def test_the_optimizer_must_fit():
    with pytest.raises(TypeError, match=r"optimizer .* not the class SGD"):
        OneCycleScheduler(SGD, 10)
    with pytest.raises(ValueError, match="cycle_momentum"):
        OneCycleScheduler(Adagrad(make_params()), 10)


def test_it_drives_sam():
    optimizer = SAM(torch.optim.SGD([torch.zeros(1)], lr=1.0, momentum=0.9))
    OneCycleScheduler(optimizer, total_size=10)
    assert optimizer.base_optimizer.param_groups[0]["lr"] < 1.0
