"""Chunks and waves on sharded parameters, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from optdsl.runtime.step import waves
from tests.distributed.problem import (
    assert_same_path,
    collectives_so_far,
    feed,
    give_gradients,
    mesh,
    noise,
    rule,
    snapshot,
)
from tests.distributed.ranks import on_ranks

ROWS = (Shard(0),)
# Shards cut through the first two and the fourth. The others lie whole on a rank, and one rank has none of the last.
CUTS = [
    ((9, 5), {"chunks": 3}),
    ((12, 7), {"chunks": (6, 3, 3)}),
    ((8, 5), {"chunks": 4}),
    ((5, 12), {"chunks": 3, "chunk_dim": 1}),
    ((5, 3, 4), {"chunks": "each"}),
    ((1, 3, 4), {"chunks": "each"}),
    ((6, 4), {}),
]


def build(name, cuts=CUTS, on=None, placements=ROWS, **options):
    tensors = [noise(shape, torch.float64, index) for index, (shape, _) in enumerate(cuts)]
    tensors = [distribute_tensor(tensor, on, placements, src_data_rank=None) if on else tensor for tensor in tensors]
    params = torch.nn.ParameterList(tensors)
    return params, rule(name, [{"params": [p], **keys} for p, (_, keys) in zip(params, cuts, strict=True)], **options)


def compare(name, on, placements=ROWS, cuts=CUTS, **options):
    sharded, single = build(name, cuts, on, placements, **options), build(name, cuts, **options)
    feed(*sharded, range(3))
    feed(*single, range(3))
    assert_same_path(sharded[0], single[0], build(name, cuts)[0], 1e-9)
    torch.testing.assert_close(snapshot(*sharded)["optimizer"]["state"], single[1].state_dict()["state"])


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("name", ["NorMuon", "Lamb", "Adafactor", "NovoGrad", "Prodigy"])
@on_ranks(2)
def test_chunks_give_the_single_process_result(name, backend):
    compare(name, mesh(), backend=backend, max_grad_norm=2.0)


@pytest.mark.parametrize("placements", ["replicated, rows", "rows, columns"])
@on_ranks(4)
def test_on_a_grid(placements):
    chosen = (Replicate(), Shard(0)) if placements == "replicated, rows" else (Shard(0), Shard(1))
    compare("NorMuon", mesh(2, 2), chosen, max_grad_norm=2.0)


@on_ranks(2)
def test_experts_that_lie_whole_on_a_rank_need_no_collective():
    params, optimizer = build("NorMuon", CUTS[4:5], mesh())
    feed(params, optimizer, range(1))
    give_gradients(params, 1)
    before = collectives_so_far()
    optimizer.step()
    assert collectives_so_far() == before and optimizer.backends_used == {"c"}


@on_ranks(2)
def test_ranks_that_disagree_on_a_gathered_gradient_all_raise():
    params, optimizer = build("Muon", CUTS[:2], mesh())
    give_gradients(params, 0)
    params[0].grad = params[0].grad if dist.get_rank() else None
    with pytest.raises(RuntimeError, match="some of the ranks"):
        optimizer.step()
    assert not optimizer.state


@on_ranks(2)
def test_sharded_matrices_go_in_waves():
    former, waves.WAVE_ELEMENTS = waves.WAVE_ELEMENTS, 30
    try:
        compare("NorMuon", mesh(), cuts=[((6, 4), {})] * 5 + [((3, 7), {})] * 2 + CUTS[:3], max_grad_norm=2.0)
    finally:
        waves.WAVE_ELEMENTS = former


def test_a_distributed_checkpoint_of_chunks_reshards(tmp_path):
    save_and_reshard(folder=str(tmp_path))


@on_ranks(2)
def save_and_reshard(folder):
    (params, optimizer), (whole_params, single) = build("Adafactor", on=mesh()), build("Adafactor")
    feed(params, optimizer, range(2))
    dcp.save(get_optimizer_state_dict(params, optimizer), checkpoint_id=folder)
    loaded = get_optimizer_state_dict(whole_params, single)
    dcp.load(loaded, checkpoint_id=folder)
    set_optimizer_state_dict(whole_params, single, loaded)
    torch.testing.assert_close(single.state_dict()["state"], snapshot(params, optimizer)["optimizer"]["state"])
