"""One of four ranks that train sharded models over gloo and compare them with unsharded ones. See test_sharded.py."""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.optim import SGD, AdamW

from optdsl.optim import Combined, Lamb, Lookahead, Scout
from tests.wrappers.helpers import assert_same, copies, make_params, set_grads

RANKS = 4
STACKS = {
    "lookahead": lambda p: Lookahead(AdamW(p, lr=0.1), 0.3, 4),
    "scout": lambda p: Scout(AdamW(p, lr=0.1), 0.05, 4),
    "combined": lambda p: Combined(Scout(SGD(p[:2], lr=0.1), 0.05, 4), AdamW(p[2:], lr=0.1), max_grad_norm=0.5),
    "generated": lambda p: Combined(
        Scout(Lamb(p[:3], lr=0.1, eps=0.1, backend="eager"), 0.05, 4), AdamW(p[3:], lr=0.1), max_grad_norm=0.5
    ),
}


def build(make, mesh=None):
    torch.manual_seed(0)
    # The last layer has one row, so all ranks but one hold empty shards of it.
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return model, make(list(model.parameters()))


def batch(step):
    return torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def train(model, optimizer, steps):
    for step in steps:
        (model(batch(step)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(params):
    return [param.full_tensor() if hasattr(param, "full_tensor") else param for param in params]


def checkpoint(model, optimizer, **options):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer, **options), strict=True))


def check_fsdp(make, mesh, folder):
    (model, optimizer), single = build(make, mesh), build(make)
    train(model, optimizer, range(7))
    dcp.save(checkpoint(model, optimizer), checkpoint_id=folder)
    as_full = StateDictOptions(full_state_dict=True)
    full = copy.deepcopy(checkpoint(model, optimizer, options=as_full))
    train(model, optimizer, range(7, 9))
    train(*single, range(9))
    expected = whole(model.parameters())
    torch.testing.assert_close(expected, whole(single[0].parameters()), rtol=0, atol=1e-12)

    for new_mesh, tolerance in ((mesh, 0), (None, 1e-12)):
        resumed = build(make, new_mesh)
        loaded = checkpoint(*resumed)
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(*resumed, **loaded)
        train(*resumed, range(7, 9))
        torch.testing.assert_close(whole(resumed[0].parameters()), expected, rtol=0, atol=tolerance)

    resumed = build(make, mesh)
    set_state_dict(*resumed, **full, options=as_full)
    train(*resumed, range(7, 9))
    assert_same(whole(resumed[0].parameters()), expected)


def check_slow_weights(mesh):
    (model, optimizer), (single, single_optimizer) = build(STACKS["lookahead"], mesh), build(STACKS["lookahead"])
    train(model, optimizer, range(6))
    train(single, single_optimizer, range(6))
    with torch.no_grad(), optimizer.slow_weights(), single_optimizer.slow_weights():
        torch.testing.assert_close(model(batch(0)), single(batch(0)))
        model.reshard()
    torch.testing.assert_close(model(batch(0)), single(batch(0)))
    with pytest.raises(ValueError, match="'wrapper_slow' of parameter 0 is not sharded like the parameter"):
        optimizer.load_state_dict(single_optimizer.state_dict())


def check_mixed_placements(grid):
    """Every way to place a parameter on a 2-D mesh, and a plain tensor, in one optimizer."""
    layouts = [
        (grid, [Shard(0), Shard(1)]),
        (grid, [Replicate(), Shard(0)]),
        (grid, [Replicate(), Replicate()]),
        (grid["rows"], [Shard(1)]),
        None,
    ]

    def place(tensor, layout):
        return tensor if layout is None else distribute_tensor(tensor, *layout, src_data_rank=None)

    # Scout takes one collective for each set of ranks that shares a parameter: the grid, and its rows.
    for make, collectives in ((STACKS["lookahead"], 0), (STACKS["scout"], 2), (STACKS["combined"], None)):
        twins = make_params(torch.float64, [(5, 3)] * len(layouts))
        params = copies(list(map(place, copies(twins), layouts)))
        optimizer, single = make(params), make(twins)
        with CommDebugMode() as communication:
            for step in range(4):
                set_grads(twins, step)
                for param, twin, layout in zip(params, twins, layouts, strict=True):
                    param.grad = place(twin.grad, layout)
                optimizer.step()
                single.step()
        assert collectives in (None, communication.get_total_counts())
        torch.testing.assert_close(whole(params), twins, rtol=0, atol=1e-12)


def check_partial_gradient(line):
    param = distribute_tensor(torch.zeros(1), line, [Replicate()]).requires_grad_()
    param.grad = type(param).from_local(torch.ones(1), line, [Partial()])
    optimizer = Combined(SGD([param], lr=1), max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm == RANKS
    assert param.full_tensor().item() == pytest.approx(-1)


def main(rank, folder):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=RANKS, rank=rank)
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    check_fsdp(STACKS["scout"], line, folder / "scout")
    check_fsdp(STACKS["generated"], grid, folder / "generated")
    check_slow_weights(line)
    check_mixed_placements(grid)
    check_partial_gradient(line)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
