"""Under FSDP2 a matrix's factors live on one rank, and a checkpoint shows them in shards."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from optdsl import optim
from tests.distributed.problem import assert_same_path, feed, from_all_ranks, mesh, snapshot, whole
from tests.distributed.ranks import on_ranks, run_on_ranks
from tests.support.same_bits import assert_same_bits
from tests.support.settings import soon

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RULES = ["SOAP", "Shampoo", "Kron", "GaLore", "APOLLO", "Dion", "SGLD"]


def build(name, on=None, **options):
    """Square matrices, whose factors have no null space for rounding to turn. Seven rows cut unevenly."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(n, n, bias=name != "Dion") for n in (7, 7, 14, 14))).double()
    if on:
        fully_shard(model, mesh=on)
    cls = getattr(optim, name)
    return model, cls(model.parameters(), **soon(cls) | options)


def assert_same_run(name, on, **options):
    (model, optimizer), (plain, alone) = build(name, on, **options), build(name, **options)
    start = whole([p.detach() for p in plain.parameters()])
    feed(model.parameters(), optimizer, range(6))
    feed(plain.parameters(), alone, range(6))
    assert_same_path(model.parameters(), list(plain.parameters()), start, 1e-8)
    torch.testing.assert_close(whole(optimizer.state_dict()["state"]), alone.state_dict()["state"])


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("name", RULES)
@on_ranks(2)
def test_shards_take_the_steps_of_one_process(name, backend):
    assert_same_run(name, mesh(), backend=backend, max_grad_norm=5.0)


@pytest.mark.parametrize("name", ["SOAP", "Dion"])
@on_ranks(4)
def test_replicas_of_shards(name):
    assert_same_run(name, mesh(2, 2))


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("experts", [4, 3, 1])
@on_ranks(2)
def test_stacks_of_experts(experts, backend):
    def run(on):
        torch.manual_seed(0)
        model = torch.nn.ParameterList([torch.randn(experts, 5, 5).double(), torch.randn(15, 5).double()])
        params = list((fully_shard(torch.nn.Sequential(model), mesh=on) if on else model).parameters())
        groups = [{"params": params[:1], "chunks": "each"}, {"params": params[1:], "chunks": 3}]
        feed(params, optimizer := optim.Kron(groups, backend=backend), range(4))
        saved = snapshot(params, optimizer)
        return saved["params"], saved["optimizer"]["state"]

    torch.testing.assert_close(run(mesh()), run(None))


@on_ranks(2)
def test_memory_and_work_divide_by_the_ranks():
    model, optimizer = build("SOAP", mesh())
    decomposed, real = [], torch.linalg.eigh
    torch.linalg.eigh = lambda x: decomposed.append(x.numel()) or real(x)
    try:
        feed(model.parameters(), optimizer, range(1))
    finally:
        torch.linalg.eigh = real
    held = sum(value.numel() for state in optimizer.state.values() for key, value in state.items() if "factor" in key)
    assert from_all_ranks((held, sum(decomposed))) == [(2 * (49 + 196),) * 2] * 2
    saved = optimizer.state_dict()["state"][0]
    assert saved.keys() == {"step", "exp_avg", "exp_avg_sq", "left_factor", "right_factor", "left_basis", "right_basis"}
    assert isinstance(saved["left_factor"], DTensor) and saved["left_factor"].placements == (Shard(0),)


@pytest.mark.parametrize("name", ["SOAP", "APOLLO"])
@on_ranks(2)
def test_a_full_state_dict_has_every_factor_and_resumes_exactly(name):
    model, optimizer = build(name, mesh())
    feed(model.parameters(), optimizer, range(3))
    options = StateDictOptions(full_state_dict=True)
    saved = whole(get_optimizer_state_dict(model, optimizer, options=options))
    twin, resumed = build(name, mesh())
    set_optimizer_state_dict(twin, resumed, saved, options=options)
    twin.load_state_dict(model.state_dict())
    for each in ((model, optimizer), (twin, resumed)):
        feed(each[0].parameters(), each[1], range(3, 6))
    assert_same_bits(*(snapshot(m.parameters(), o)["params"] for m, o in ((twin, resumed), (model, optimizer))))


def save(folder, name):
    model, optimizer = build(name, mesh())
    feed(model.parameters(), optimizer, range(3))
    dcp.save({"model": model.state_dict(), "optim": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)


def resume(folder, name):
    model, optimizer = build(name, mesh() if dist.is_initialized() else None)
    loaded = {"model": model.state_dict(), "optim": get_optimizer_state_dict(model, optimizer)}
    dcp.load(loaded, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, loaded["optim"])
    feed(model.parameters(), optimizer, range(3, 6))
    plain, unbroken = build(name)
    start = whole([p.detach() for p in plain.parameters()])
    feed(plain.parameters(), unbroken, range(6))
    assert_same_path(model.parameters(), list(plain.parameters()), start, 1e-8)


@pytest.mark.parametrize("name", ["SOAP", "Dion"])
def test_a_checkpoint_moves_to_other_numbers_of_ranks(name, tmp_path):
    run_on_ranks(2, save, folder=tmp_path, name=name)
    run_on_ranks(3, resume, folder=tmp_path, name=name)
    resume(tmp_path, name)


@pytest.mark.parametrize("name", ["SOAP", "Kron"])
@on_ranks(2)
def test_stepping_in_backward_keeps_the_owners(name):
    def run(in_backward):
        model, optimizer = build(name, mesh())
        if in_backward:
            optim.step_in_backward(optimizer)
        for step in range(4):
            x = torch.randn(20, 14, generator=torch.Generator().manual_seed(step)).double()
            model.forward = lambda x: model[1](model[0](x[:, :7])).square().sum() + model[3](model[2](x)).square().sum()
            model(x).backward()
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(model.parameters(), optimizer)["params"]

    torch.testing.assert_close(run(True), run(False))
