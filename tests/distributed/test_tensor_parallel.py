"""Tensor parallelism, alone and under FSDP2, and every other placement of a `DTensor`, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from optdsl.optim import AdamP, AdamW, Combined, Lamb, Lookahead, Muon, step_in_backward
from tests.distributed.problem import (
    ONE_OF_EACH_SHAPE,
    assert_same_path,
    feed,
    mesh,
    noise,
    rule,
    snapshot,
    whole,
)
from tests.distributed.ranks import on_ranks
from tests.support.formats import FORMATS
from tests.support.same_bits import assert_same_bits


def block(on=None):
    """In parallel, the norm sees a part of the sequence, so its gradients are partial sums. The head stays plain."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.Linear(6, 2)).double()
    if on is not None:
        plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1)), "3": RowwiseParallel()}
        parallelize_module(model, on, plan, src_data_rank=None)
    return model


def optimizer_for(name, model):
    if name != "Muon":
        return rule(name, model.parameters(), max_grad_norm=0.1)
    matrices, rest = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    return Combined(Muon(matrices), Lookahead(Lamb(rest), 0.5, 2), max_grad_norm=0.1)


def fit(model, optimizer, on=None):
    for step in range(3):
        inputs = noise((2, 4, 6), torch.float64, step)
        model(inputs.chunk(on.size(), 1)[on.get_local_rank()] if on else inputs).square().mean().backward()
        gradients = [param.grad for param in model.parameters()]
        optimizer.step()
        assert all(param.grad is gradient for param, gradient in zip(model.parameters(), gradients, strict=True))
        optimizer.zero_grad()


def compare(name, model, on):
    optimizer, single = optimizer_for(name, model), block()
    fit(model, optimizer, on)
    fit(single, optimizer_for(name, single))
    assert_same_path(model.parameters(), single.parameters(), block().parameters(), 1e-9)
    assert getattr(optimizer, "optimizers", [optimizer])[0].backends_used == {"c"}


@pytest.mark.parametrize("name", ONE_OF_EACH_SHAPE)
@on_ranks(2)
def test_columns_rows_and_sequence(name):
    compare(name, block(mesh()), mesh())


@pytest.mark.parametrize("name", ONE_OF_EACH_SHAPE)
@on_ranks(4)
def test_under_fsdp(name):
    data, tensor = mesh(2, 2)["outer"], mesh(2, 2)["inner"]
    compare(name, fully_shard(block(tensor), mesh=data), tensor)


@on_ranks(2)
def test_step_in_backward_completes_partial_gradients():
    model, single = block(mesh()), block()
    handle = step_in_backward(optimizer := Lamb(model.parameters()))
    fit(model, optimizer, mesh())
    handle.remove()
    fit(single, Lamb(single.parameters()))
    assert_same_path(model.parameters(), single.parameters(), block().parameters(), 1e-9)


PLACEMENTS = [
    [Shard(0), Shard(1)],
    [Shard(1), Shard(0)],
    [Shard(0), Shard(0)],
    [Replicate(), Shard(1)],
    [Shard(0), Replicate()],
    [Replicate(), Replicate()],
]


def spread(tensor, placements):
    return distribute_tensor(tensor, mesh(2, 2), placements, src_data_rank=None).requires_grad_()


@pytest.mark.parametrize("name", [*ONE_OF_EACH_SHAPE, "CAME", "NorMuon", "NovoGrad"])
@on_ranks(4)
def test_every_placement_in_one_optimizer(name):
    """The single row and the single column leave shards empty."""
    cases = [(shape, placements) for shape in ((5, 7), (1, 3), (3, 1)) for placements in PLACEMENTS]
    start = [noise(shape, torch.float64, index) for index, (shape, _) in enumerate(cases)]
    params = [spread(tensor.clone(), placements) for tensor, (_, placements) in zip(start, cases, strict=True)]
    single = [tensor.clone().requires_grad_() for tensor in start]
    for each in (params, single):
        backend = "auto" if name in ONE_OF_EACH_SHAPE else "eager"
        feed(each, rule(name, each, max_grad_norm=1.0, backend=backend), range(3))
    assert_same_path(params, single, start, 1e-9)


@pytest.mark.parametrize("form", ["stochastic", "kahan"])
@on_ranks(4)
def test_rounding_does_not_depend_on_the_placement(form):
    dtype, options = FORMATS[form]
    start = [noise((5, 7), dtype, index) for index in range(len(PLACEMENTS))]
    results = []
    for params in (list(map(spread, whole(start), PLACEMENTS)), [tensor.requires_grad_() for tensor in start]):
        optimizer = AdamW(params, lr=0.01, backend="eager", **options)
        feed(params, optimizer, range(3))
        results.append(snapshot(params, optimizer))
    assert_same_bits(*results)


@on_ranks(2)
def test_all_ranks_refuse_if_one_lacks_a_partial_gradient():
    model = block(mesh())
    optimizer = AdamW(model.named_parameters())
    fit(model, optimizer, mesh())
    before = snapshot(model.parameters(), optimizer)
    model(noise((2, 2, 6), torch.float64, 0)).sum().backward()
    if dist.get_rank() == 1:
        model[0].zero_grad()
    with pytest.raises(RuntimeError, match=r"AdamW: parameter '0\.weight' has a gradient on some of the ranks"):
        optimizer.step()
    assert_same_bits(snapshot(model.parameters(), optimizer), before)


@on_ranks(2)
def test_placements_that_cannot_work_are_refused_by_name():
    filters = distribute_tensor(torch.ones(4, 2, 2, 2), mesh(), [Shard(1)], src_data_rank=None)
    with pytest.raises(ValueError, match=r"'filters' .* is sharded along an axis that this rule flattens"):
        AdamP([("filters", filters.requires_grad_())])
    pending = type(filters).from_local(torch.ones(2), mesh(), [Partial()])
    with pytest.raises(ValueError, match=r"'pending' .* Partial placement"):
        AdamW([("pending", pending.requires_grad_())])
