"""`create_optimizer` on sharded and replicated models, against one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from optdsl.optim import create_optimizer
from tests.distributed.problem import assert_same_path, mesh, snapshot
from tests.distributed.ranks import on_ranks
from tests.support.assignment import assignment
from tests.support.same_bits import assert_same_bits

TOKENS = torch.arange(10).view(2, 5) % 7


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.positions, self.experts = nn.Parameter(torch.randn(1, 5, 6)), nn.Parameter(torch.randn(3, 18, 6) / 4)
        self.embed, self.conv, self.qkv = nn.Embedding(7, 6), nn.Conv1d(5, 5, 3, padding=1), nn.Linear(6, 18)
        self.head = nn.Linear(6, 7)
        self.double()

    def no_weight_decay(self):
        return {"positions"}

    def forward(self, tokens):
        hidden = self.qkv(self.conv(self.embed(tokens) + self.positions)).tanh()
        return self.head(torch.einsum("btd,edh->ebth", hidden, self.experts).tanh().sum(0))


def sharded(seed=0):
    model = Model(seed)
    for module in (model.qkv, model):
        fully_shard(module, mesh=mesh())
    return model


def start(model, name="normuon"):
    overrides = {"qkv.weight": {"chunks": 3}}
    return model, create_optimizer(model, name, lr=0.01, weight_decay=0.1, max_grad_norm=0.5, overrides=overrides)


def train(model, optimizer, steps):
    for _ in range(steps):
        nn.functional.cross_entropy(model(TOKENS).mT, TOKENS.flip(1)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("how", "name"), [("fully_shard", "normuon"), ("fully_shard", "adamp"), ("DDP", "normuon")])
@on_ranks(2)
def test_it_assigns_and_trains_as_one_process(how, name):
    spread = start(nn.parallel.DistributedDataParallel(Model()) if how == "DDP" else sharded(), name)
    single = start(Model(), name)
    assert assignment(spread[1]) == assignment(single[1])
    assert "experts (3, 18, 6)" in spread[1].explain()
    train(*spread, 3)
    train(*single, 3)
    assert_same_path(spread[0].parameters(), single[0].parameters(), Model().parameters(), 1e-9)


@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_resumes_bit_for_bit(flatten, tmp_path):
    save_and_resume(folder=str(tmp_path), flatten=flatten)


@on_ranks(2)
def save_and_resume(folder, flatten):
    whole, resumed = (start(sharded(seed)) for seed in range(2))
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    train(*whole, 2)
    dcp.save(dict(zip("wo", get_state_dict(*whole, options=options), strict=True)), checkpoint_id=folder)
    saved = dict(zip("wo", get_state_dict(*resumed, options=options), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=saved["w"], optim_state_dict=saved["o"], options=options)
    for run in (whole, resumed):
        train(*run, 2)
    assert_same_bits(*(snapshot(model.parameters(), optimizer) for model, optimizer in (resumed, whole)))


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_what_fsdp1_has_flattened_is_refused(use_orig_params):
    model = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    with pytest.raises(ValueError, match="has been flattened"):
        create_optimizer(model, "adamw")
