"""DDP and `ZeroRedundancyOptimizer` against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import StepLR

from optdsl import optim
from optdsl.optim import AdamW, Lamb, Prodigy, step_in_backward
from tests.distributed.problem import (
    MATRICES_ONLY,
    ONE_OF_EACH_SHAPE,
    assert_same_path,
    feed,
    from_all_ranks,
    loss,
    network,
    rule,
    train,
)
from tests.distributed.ranks import on_ranks
from tests.support.formats import FORMATS
from tests.support.same_bits import assert_same_bits


def zero(name, params, **options):
    """ZeRO keeps a `process_group` argument for itself, so the rule's is bound beforehand."""
    make = partial(getattr(optim, name), process_group=dist.group.WORLD)
    return ZeroRedundancyOptimizer(params, make, lr=1.0 if name == "Prodigy" else 0.01, **options)


def assert_replicas_agree(model):
    first, *others = from_all_ranks(model.state_dict())
    assert_same_bits(others, [first] * len(others))


@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize("make", [rule, zero])
@pytest.mark.parametrize("name", ONE_OF_EACH_SHAPE)
@on_ranks(2)
def test_gives_the_single_process_result(name, make, as_views):
    model, single, start = (network(bias=name not in MATRICES_ONLY) for _ in range(3))
    options = {"parameters_as_bucket_view": as_views} if make is zero else {}
    optimizer = make(name, model.parameters(), max_grad_norm=0.1, **options)
    train(DistributedDataParallel(model, gradient_as_bucket_view=as_views), optimizer, range(3), split=True)
    train(single, rule(name, single.parameters(), max_grad_norm=0.1), range(3))
    assert_same_path(model.parameters(), single.parameters(), start.parameters(), 1e-9)
    assert_replicas_agree(model)
    assert getattr(optimizer, "optim", optimizer).backends_used == {"c"}


@pytest.mark.parametrize("form", FORMATS)
@on_ranks(2)
def test_replicas_stay_identical_in_every_format(form):
    dtype, options = FORMATS[form]
    model = network(dtype)
    torch.manual_seed(dist.get_rank())
    optimizer = AdamW(model.parameters(), lr=0.01, **options)
    train(DistributedDataParallel(model), optimizer, range(4), split=True)
    assert not torch.equal(model[3].weight, network(dtype)[3].weight)
    assert_replicas_agree(model)
    assert_same_bits(*from_all_ranks(optimizer.state_dict()))


@pytest.mark.parametrize(
    ("name", "form"), [*(("AdamW", form) for form in FORMATS), ("Prodigy", "float32"), ("AdamWScheduleFree", "kahan")]
)
@on_ranks(2)
def test_zero_resumes_bit_for_bit(name, form):
    """Its load writes into the rule's `state` and groups, and never calls `load_state_dict`."""
    dtype, options = FORMATS[form]
    model, twin = network(dtype), network(dtype)
    optimizer, resumed = (zero(name, each.parameters(), **options) for each in (model, twin))
    feed(model.parameters(), optimizer, range(3))
    feed(twin.parameters(), resumed, [9])  # so that there are tables for the load to make stale
    optimizer.consolidate_state_dict()
    saved = from_all_ranks(optimizer.state_dict() if dist.get_rank() == 0 else None)[0]
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    feed(model.parameters(), optimizer, range(3, 6))
    feed(twin.parameters(), resumed, range(3, 6))
    assert_same_bits(twin.state_dict(), model.state_dict())
    assert_same_bits(resumed.optim.state_dict(), optimizer.optim.state_dict())


@on_ranks(2)
def test_zero_with_the_bare_class_a_schedule_and_an_added_group():
    model, single = network(), network()
    for each, make in ((model, partial(ZeroRedundancyOptimizer, optimizer_class=Lamb)), (single, Lamb)):
        optimizer = make(list(each[:4].parameters()), lr=0.01)
        optimizer.add_param_group({"params": list(each[4:].parameters()), "lr": 0.03})
        scheduler = StepLR(optimizer, 1, 0.5)
        for step in range(3):
            feed(each.parameters(), optimizer, [step])
            scheduler.step()
    assert_same_path(model.parameters(), single.parameters(), network().parameters(), 1e-9)


@pytest.mark.parametrize("name", ["AdamW", "Prodigy"])
@on_ranks(3)
def test_zero_leaves_a_rank_without_parameters(name):
    torch.manual_seed(0)
    model = nn.Linear(3, 2).double()
    single, start = ([param.detach().clone().requires_grad_() for param in model.parameters()] for _ in range(2))
    optimizer, reference = zero(name, model.parameters(), max_grad_norm=0.1), rule(name, single, max_grad_norm=0.1)
    assert 0 in from_all_ranks(len(optimizer.optim.param_groups[0]["params"]))
    feed(model.parameters(), optimizer, range(4))
    feed(single, reference, range(4))
    assert_same_path(model.parameters(), single, start, 1e-9)
    assert optimizer.optim.grad_norm.item() == pytest.approx(reference.grad_norm.item(), rel=1e-12)
    assert optimizer.param_groups[0].get("d", 0) == pytest.approx(reference.param_groups[0].get("d", 0), rel=1e-9)


@on_ranks(2)
def test_a_stage_of_a_pipeline_without_gradients_joins_the_sums():
    model, single = network(), network()
    stage = list((model[:4], model[4:])[dist.get_rank()].parameters())
    optimizer = Prodigy(stage, max_grad_norm=0.1, process_group=dist.group.WORLD)
    reference = Prodigy(single.parameters(), max_grad_norm=0.1)
    for step in range(4):
        feed(model[: 4 if step == 1 else None].parameters(), optimizer, [step])
        feed(single[: 4 if step == 1 else None].parameters(), reference, [step])
    expected, start = ((each[:4], each[4:])[dist.get_rank()].parameters() for each in (single, network()))
    assert_same_path(stage, expected, start, 1e-9)


@on_ranks(2)
def test_step_in_backward_refuses_ddp_whichever_comes_first():
    model = network()
    optimizer = AdamW(model.parameters())
    handle = step_in_backward(optimizer)
    replica = DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="DistributedDataParallel averages gradients after the step"):
        loss(replica, 0, split=True).backward()
    assert_same_bits(model.state_dict(), network().state_dict())
    handle.remove()
    with pytest.raises(ValueError, match="DistributedDataParallel averages gradients after the step"):
        step_in_backward(optimizer)
    unrelated = network()
    handle = step_in_backward(AdamW(unrelated.parameters()))
    loss(unrelated, 0).backward()
    assert unrelated[0].weight.grad is None
