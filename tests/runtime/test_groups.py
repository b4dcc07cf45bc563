"""One bucket serves many parameter groups, and each parameter gets its own group's hyperparameters."""

from unittest import mock

import pytest
import torch

from optdsl import optim
from optdsl.runtime.step import stepper
from tests.support.launches import intercept_launches
from tests.support.same_bits import assert_same_bits
from tests.triton.problem import INTERPRETER, give_gradients, parameters, random

SHAPES = [(3, 5), (4, 2), (3, 5), (2, 6)]
BACKENDS = ["eager", "c", pytest.param("triton", marks=INTERPRETER)]


def own_settings(index):
    return {"lr": 0.01 * (index + 1), "weight_decay": 0.1 * index}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Muon", "Adafactor"])
def test_groups_equal_an_optimizer_each(name, backend):
    cls = getattr(optim, name)
    settings = [own_settings(index) | {"maximize": index == 2} for index in range(len(SHAPES))]
    joint = cls([{"params": [p], **own} for p, own in zip(random(SHAPES, 0), settings, strict=True)], backend=backend)
    apart = [cls([p], backend=backend, **own) for p, own in zip(random(SHAPES, 0), settings, strict=True)]
    for step in range(3):
        give_gradients(joint, step)
        parameters(joint)[step].grad = None
        for index, (group, alone) in enumerate(zip(joint.param_groups, apart, strict=True)):
            lr = 0.01 * (index + step + 1)
            group["lr"] = alone.param_groups[0]["lr"] = torch.tensor(lr) if index == 3 else lr
            parameters(alone)[0].grad = group["params"][0].grad
            alone.step()
        joint.step()
    assert_same_bits(parameters(joint), [parameters(alone)[0] for alone in apart])
    assert joint.backends_used == {backend}


def layer_wise(cls, count, **options):
    params = random([(4,)] * count, 0, torch.float64)
    return cls([{"params": [param], **own_settings(index)} for index, param in enumerate(params)], **options)


def test_a_hundred_scheduled_groups_are_one_launch_and_one_bucketing(monkeypatch):
    ours, theirs = layer_wise(optim.AdamW, 100), layer_wise(torch.optim.AdamW, 100)
    ours.explain()  # runs the self-check, which launches too
    launches = []
    intercept_launches(monkeypatch, lambda _, launch: launches.append(launch()))
    monkeypatch.setattr(stepper, "sort_into_buckets", sort := mock.Mock(wraps=stepper.sort_into_buckets))
    for optimizer in (ours, theirs):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in optimizer.param_groups], 9)
        for step in range(4):
            give_gradients(optimizer, step)
            optimizer.step()
            scheduler.step()
            launches.clear() if (optimizer, step) == (ours, 0) else None
    torch.testing.assert_close(parameters(ours), parameters(theirs), rtol=1e-12, atol=0)
    assert (len(launches), sort.call_count) == (3, 1)
    assert "100 tensors of groups 0, 1, 2, 3, 4, 5, 6, 7 and 92 more" in ours.explain()


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_one_group_may_change_its_variant_options_and_a_list_in_place(backend):
    ours, theirs = layer_wise(optim.Adam, 3, backend=backend), layer_wise(torch.optim.Adam, 3)
    for optimizer in (ours, theirs):
        groups = optimizer.param_groups
        groups[0]["betas"] = [0.9, 0.99]
        for step in range(5):
            groups[0]["betas"][0] = 0.9 - 0.1 * step
            groups[1]["decoupled_weight_decay"] = step == 2
            groups[2]["maximize"] = step == 3
            give_gradients(optimizer, step)
            optimizer.step()
    torch.testing.assert_close(parameters(ours), parameters(theirs), rtol=1e-12, atol=0)


def test_a_parameter_that_moves_to_the_next_group_takes_its_rate():
    first, second = torch.zeros(1), torch.zeros(1)
    first.grad, second.grad = torch.ones(1), torch.ones(1)
    optimizer = optim.SGD([{"params": [first, second], "lr": 1.0}, {"params": [], "lr": 10.0}])
    optimizer.step()
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop())
    optimizer.step()
    assert (first.item(), second.item()) == (-2, -11)


def test_a_bad_value_in_one_group_is_refused_at_every_step_until_it_is_mended():
    optimizer = layer_wise(optim.AdamW, 3)
    give_gradients(optimizer, 0)
    optimizer.step()
    optimizer.param_groups[2]["betas"] = (0.9,)
    for _ in range(2):
        with pytest.raises(ValueError, match="betas must have 2 items"):
            optimizer.step()
    optimizer.param_groups[2]["betas"] = (0.9, 0.99)
    optimizer.step()
    assert [entries["step"] for entries in optimizer.state.values()] == [2, 2, 2]


@pytest.mark.parametrize(("backend", "stages"), [("eager", [0, 1]), ("c", [1])])  # C takes both in one call
def test_each_stage_is_a_named_range_in_the_profiler(backend, stages):
    optimizer = layer_wise(optim.Lamb, 1, backend=backend)
    give_gradients(optimizer, 0)
    optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    names = [event.name for event in profile.events() if event.name.startswith("Lamb")]
    assert names == [f"Lamb.step: stage {stage}" for stage in stages]
