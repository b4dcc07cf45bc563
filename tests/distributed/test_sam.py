"""SAM on replicas and on shards, and through `torch.distributed.checkpoint`."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

from optdsl.optim import SAM, AdamW, Lookahead
from tests.distributed.problem import assert_same_path, loss, network, sharded, snapshot
from tests.distributed.ranks import on_ranks, run_on_ranks
from tests.distributed.test_checkpoints import checkpoint
from tests.distributed.test_replicas import assert_replicas_agree
from tests.support.same_bits import assert_same_bits


def train(model, optimizer, steps, *, split=False):
    for step in steps:
        optimizer.step(lambda step=step: loss(model, step, split=split).backward())


@pytest.mark.parametrize("engine", ["DDP", "ZeRO", "FSDP2"])
@on_ranks(2)
def test_gives_the_single_process_result(engine):
    model, single = sharded(network()) if engine == "FSDP2" else DistributedDataParallel(network()), network()
    params = list(model.parameters())
    base = ZeroRedundancyOptimizer(params, AdamW, lr=0.01) if engine == "ZeRO" else AdamW(params, lr=0.01)
    train(model, SAM(base, 0.5, adaptive=True), range(3), split=True)
    train(single, SAM(AdamW(single.parameters(), lr=0.01), 0.5, adaptive=True), range(3))
    assert_same_path(params, single.parameters(), network().parameters(), 1e-9)
    if engine != "FSDP2":
        assert_replicas_agree(model)


@on_ranks(2)
def test_replicas_that_each_climb_their_own_gradient_stay_identical():
    model = DistributedDataParallel(network(torch.bfloat16))
    optimizer = SAM(AdamW(model.parameters(), lr=0.01, rounding="stochastic", backend="eager"), 0.5)
    for step in range(3):
        for context, action in ((model.no_sync, optimizer.first_step), (nullcontext, optimizer.second_step)):
            with context():
                loss(model, step, split=True).backward()
            action(zero_grad=True)
    assert not torch.equal(model.module[3].weight, network(torch.bfloat16)[3].weight)
    assert_replicas_agree(model)


@on_ranks(2)
def test_the_norm_of_shards_takes_one_collective():
    model = sharded(network())
    optimizer = SAM(torch.optim.SGD(model.parameters()))
    for step in range(2):
        loss(model, step).backward()
        with CommDebugMode() as communication:
            optimizer.first_step()
            optimizer.second_step(zero_grad=True)
    assert communication.get_total_counts() == 1


def stop_and_resume(folder, wrap):
    def build(rho):
        model = sharded(network(torch.bfloat16))
        base = AdamW(model.parameters(), lr=0.01, rounding="stochastic", backend="eager")
        return model, SAM(Lookahead(base, 0.5, 2) if wrap else base, rho)

    unbroken, resumed = build(0.5), build(0.0)
    train(*unbroken, range(3))
    dcp.save(checkpoint(*unbroken), checkpoint_id=folder)
    dcp.load(loaded := checkpoint(*resumed), checkpoint_id=folder)
    set_state_dict(*resumed, **loaded)
    for each in (unbroken, resumed):
        train(*each, range(3, 5))
    assert_same_bits(*(snapshot(model.parameters(), optimizer) for model, optimizer in (resumed, unbroken)))


@pytest.mark.parametrize("wrap", [False, True], ids=["alone", "around Lookahead"])
def test_a_distributed_checkpoint_resumes_bit_for_bit(wrap, tmp_path):
    run_on_ranks(2, stop_and_resume, folder=tmp_path, wrap=wrap)
