"""What default options must get right when ranks share a model."""

import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from optdsl import optim
from tests.distributed.problem import (
    assert_same_path,
    feed,
    from_all_ranks,
    give_gradients,
    loss,
    network,
    rule,
    sharded,
    train,
    whole,
)
from tests.distributed.ranks import on_ranks
from tests.support.same_bits import assert_same_bits


@pytest.mark.parametrize(("name", "options"), [("SGD", {"max_grad_norm": 0.1}), ("Prodigy", {}), ("SGLD", {})])
@on_ranks(2)
def test_zero_gives_one_processs_result_with_no_process_group(name, options):
    model, single = network(), network()
    feed(
        model.parameters(), ZeroRedundancyOptimizer(model.parameters(), getattr(optim, name), lr=1, **options), range(4)
    )
    feed(single.parameters(), rule(name, single.parameters(), lr=1, **options), range(4))
    assert_same_path(model.parameters(), single.parameters(), network().parameters(), 1e-9)


@on_ranks(2)
def test_stages_of_a_pipeline_draw_different_noise():
    param = torch.zeros(4000)
    param.grad = torch.zeros_like(param)
    optim.SGLD([param], process_group=dist.group.WORLD).step()
    assert abs(torch.cosine_similarity(*from_all_ranks(param), 0)) < 0.06


@on_ranks(2)
def test_they_draw_the_same_in_backward_as_in_a_step():
    param, twin = (torch.zeros(40, requires_grad=True) for _ in range(2))
    optimizers = [optim.SGLD([each], seed=1, process_group=dist.group.WORLD) for each in (param, twin)]
    optim.step_in_backward(optimizers[0])
    for each, optimizer in zip((param, twin), optimizers, strict=True):
        each.sum().backward()
        optimizer.step()
    assert_same_bits(param, twin)


@on_ranks(2)
def test_replicas_choose_the_same_seeds_whatever_each_has_done_before():
    params = [torch.zeros(size, requires_grad=True) for size in (3, 4)]
    torch.manual_seed(dist.get_rank())
    with mock.patch("optdsl.runtime.seeds.default_seed"):
        importlib.reload(importlib.import_module("optdsl.runtime.seeds"))  # the ranks of the tests have a fixed seed
        if dist.get_rank() == 0:
            optim.SGLD(params)
        optimizers = [*(optim.SGLD([param]) for param in params), ZeroRedundancyOptimizer(params, optim.SGLD).optim]
    seeds = [optimizer.param_groups[0]["seed"] for optimizer in optimizers]
    assert from_all_ranks(seeds) == [seeds] * 2 and len(set(seeds)) == 3


@pytest.mark.parametrize("kind", ["eval", "slow_weights", "sync_params"])
@on_ranks(2)
def test_fsdp_gathers_the_weights_that_were_put_in_after_a_validation(kind):
    def losses(model):
        optimizer = optim.Lookahead(rule("AdamWScheduleFree", model.parameters()), sync_period=2)
        train(model, optimizer, range(3))
        with torch.no_grad():
            found = [loss(model, 0)]
            if kind == "slow_weights":
                with optimizer.slow_weights():
                    found.append(loss(model, 0))
            else:
                getattr(optimizer, kind)()
                found.append(loss(model, 0))
                optimizer.train()
            return [*found, loss(model, 0)]

    expected = losses(network())
    assert expected[0] != expected[1]
    torch.testing.assert_close(losses(sharded(network())), expected, rtol=1e-9, atol=0)


@on_ranks(2)
def test_factors_stay_with_a_parameter_that_moves_to_another_group():
    def run(model):
        params = list(model.parameters())
        optimizer = rule("Shampoo", params, start_preconditioning_step=2, matrix_eps=0.1)
        feed(params, optimizer, range(2))
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop(0)], "lr": 0.1})
        saved = whole(optimizer.state_dict())["state"]
        feed(params, optimizer, range(2, 4))
        return saved, whole([param.detach() for param in params])

    torch.testing.assert_close(run(sharded(network(bias=False))), run(network(bias=False)))


@on_ranks(2)
def test_a_gradient_is_zero_only_if_all_its_shards_are():
    def run(model):
        params = list(model.parameters())
        optimizer = rule("GaLore", params, rank=1)
        give_gradients(params, 0)  # the last has one row, and so an empty shard
        params[0].grad.zero_()
        optimizer.step()
        feed(params, optimizer, [1])
        return [optimizer.state[param]["step"].item() for param in params], whole([p.detach() for p in params])

    counts, weights = run(sharded(network(bias=False)))
    assert counts == [1, 2, 2, 2]
    torch.testing.assert_close(weights, run(network(bias=False))[1])


@on_ranks(2)
def test_all_ranks_hold_back_a_parameter_whose_owner_failed():
    params = list(sharded(network(bias=False)).parameters())
    optimizer = rule("GaLore", params, rank=1, update_proj_gap=1)
    feed(params, optimizer, [0])
    before = whole([[param.detach() for param in params], optimizer.state_dict()])
    with mock.patch("torch.linalg.svd", side_effect=torch.linalg.LinAlgError()), pytest.warns(match="in float64"):
        feed(params, optimizer, [1])
    assert_same_bits(whole([[param.detach() for param in params], optimizer.state_dict()]), before)


@pytest.mark.parametrize("name", ["NorMuon", "Dion"])
@on_ranks(2)
def test_transposed_weights_under_fsdp(name):
    def run(model):
        params = list(model.parameters())[1:]
        optimizer = rule(name, params, transposed=True)
        feed(params, optimizer, range(2))
        optimizer.load_state_dict(optimizer.state_dict())
        feed(params, optimizer, [2])
        return params

    start = list(network(bias=False).parameters())[1:]
    tolerance = 0.05 if name == "NorMuon" else 1e-6  # it iterates in bfloat16
    assert_same_path(run(sharded(network(bias=False))), run(network(bias=False)), start, tolerance)
