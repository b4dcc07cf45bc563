"""FSDP2 against one process."""

import optdsl_generated
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from optdsl.optim import AdamW, Combined, Lamb, Lookahead, Muon, Scout, step_in_backward
from tests.distributed.problem import (
    MATRICES_ONLY,
    ONE_OF_EACH_SHAPE,
    assert_same_path,
    collectives_so_far,
    feed,
    from_all_ranks,
    give_gradients,
    loss,
    mesh,
    network,
    rule,
    sharded,
    snapshot,
    train,
    whole,
)
from tests.distributed.ranks import on_ranks
from tests.support.formats import FORMATS
from tests.support.same_bits import assert_same_bits
from tests.support.settings import TURNED_BY_ROUNDING


def compare(name, shard=sharded, *, tolerance=1e-9, split=True, **options):
    """Trains in float64, each rank on its own data, so the order of sums is all that differs from one process."""
    bias = name not in MATRICES_ONLY
    model, single, start = shard(network(bias=bias)), network(bias=bias), network(bias=bias)
    optimizer, reference = (rule(name, each.parameters(), **options) for each in (model, single))
    train(model, optimizer, range(3), split=split)  # an odd number, so that steps of one size cannot cancel
    train(single, reference, range(3))
    for each in (optimizer, reference) if hasattr(optimizer, "eval") else ():
        each.eval()
    assert_same_path(model.parameters(), single.parameters(), start.parameters(), tolerance)
    return optimizer, reference


@pytest.mark.sampled
@pytest.mark.parametrize("name", optdsl_generated.__all__)
@on_ranks(2)
def test_every_rule_gives_the_single_process_result(name):
    rank = {"rank": 2} if name.startswith("GaLore") else {}  # no more directions than the gradients have
    compare(name, backend="eager", split=name not in TURNED_BY_ROUNDING, **rank)


@pytest.mark.parametrize("name", ONE_OF_EACH_SHAPE)
@on_ranks(3)
def test_shards_stay_on_the_kernels(name):
    optimizer, _ = compare(name)
    assert optimizer.backends_used == {"c"}


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Muon"])
@on_ranks(2)
def test_cpu_offload(name):
    optimizer, _ = compare(name, lambda model: sharded(model, offload_policy=CPUOffloadPolicy(pin_memory=False)))
    assert optimizer.backends_used == {"c"}


@pytest.mark.parametrize("name", ONE_OF_EACH_SHAPE)
@on_ranks(4)
def test_a_mesh_that_replicates_and_shards(name):
    optimizer, _ = compare(name, lambda model: sharded(model, mesh(2, 2)), max_grad_norm=0.1)
    assert optimizer.backends_used == {"c"}
    parts = from_all_ranks([param.detach().to_local() for param in optimizer.param_groups[0]["params"]])
    assert_same_bits(parts[:2], parts[2:])


@pytest.mark.parametrize("name", ONE_OF_EACH_SHAPE)
@on_ranks(2)
def test_one_rank_on_eager_and_one_on_c(name):
    backend = ["eager", "c"][dist.get_rank()]
    optimizer, _ = compare(name, backend=backend, max_grad_norm=0.1)
    assert optimizer.backends_used == {backend}


@on_ranks(2)
def test_one_shard_falls_to_eager_in_the_middle_of_training():
    model, single = sharded(network()), network()
    optimizer, reference = (Lamb(each.parameters(), lr=0.01) for each in (model, single))
    feed(model.parameters(), optimizer, range(2))
    give_gradients(model.parameters(), 2)
    if dist.get_rank() == 1:
        gradient = model[3].weight.grad
        gradient._local_tensor = gradient.to_local().T.contiguous().T
    optimizer.step()
    assert optimizer.backends_used == [{"c"}, {"c", "eager"}][dist.get_rank()]
    feed(single.parameters(), reference, range(3))
    assert_same_path(model.parameters(), single.parameters(), network().parameters(), 1e-9)


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("form", FORMATS)
@on_ranks(3)
def test_an_elementwise_rule_has_the_single_process_bits(form, backend):
    dtype, options = FORMATS[form]
    results = []
    for model in (sharded(network(dtype)), network(dtype)):
        optimizer = AdamW(model.parameters(), lr=0.01, backend=backend, **options)
        feed(model.parameters(), optimizer, range(4))
        assert optimizer.backends_used == {backend}
        results.append(snapshot(model.parameters(), optimizer))
    assert_same_bits(*results)
    assert ("exp_avg_scales" in results[0]["optimizer"]["state"][2]) == ("state_dtype" in options)


@on_ranks(4)
def test_replicas_of_a_shard_round_alike():
    dtype, options = FORMATS["int8"]
    model = sharded(network(dtype), mesh(2, 2))
    optimizer = AdamW(model.parameters(), lr=0.01, **options)
    torch.manual_seed(dist.get_rank())
    train(model, optimizer, range(4), split=True)
    parts = from_all_ranks([param.detach().to_local() for param in model.parameters()])
    assert_same_bits(parts[:2], parts[2:])


@on_ranks(2)
def test_clipping_equals_clip_grad_norm_over_all_ranks():
    model, single = sharded(network()), network()
    optimizer, reference = AdamW(model.parameters(), max_grad_norm=0.01), torch.optim.AdamW(single.parameters())
    for step in range(3):
        loss(model, step, split=True).backward()
        loss(single, step).backward()
        norm = nn.utils.clip_grad_norm_(single.parameters(), 0.01)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        assert norm > 0.01 and optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-12)
    assert_same_path(model.parameters(), single.parameters(), network().parameters(), 1e-9)


@on_ranks(2)
def test_wrappers_around_generated_rules():
    model, single = sharded(network()), network()
    for each in (model, single):
        matrices, rest = ([p for p in each.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
        optimizer = Combined(Scout(Muon(matrices), 0.5, 2), Lookahead(Lamb(rest), 0.5, 2), max_grad_norm=0.1)
        train(each, optimizer, range(5))
    assert_same_path(model.parameters(), single.parameters(), network().parameters(), 1e-9)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(fused):
    model = sharded(network(torch.float32), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer, scaler = Lamb(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
    for step in range(4):
        scaler.scale(loss(model, step, split=True)).backward()
        if step % 2 == 0 and dist.get_rank() == 1:
            model[3].weight.grad.to_local()[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert [state["step"] for state in optimizer.state.values()] == [2] * 8
    assert all(param.isfinite().all() for param in whole([param.detach() for param in model.parameters()]))


@on_ranks(2)
def test_a_step_bumps_the_version_of_the_dtensor():
    params = list(sharded(network()).parameters())
    versions = [param._version for param in params]
    for backend in ("c", "eager"):
        optimizer = AdamW(params, backend=backend)
        feed(params, optimizer, [0])
        assert all(param._version > version for param, version in zip(params, versions, strict=True)), backend
        versions = [param._version for param in params]


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
@on_ranks(2)
def test_step_in_backward_equals_the_ordinary_step(name):
    results = []
    for early in (True, False):
        model = sharded(network())
        optimizer = rule(name, model.parameters())
        if early:
            step_in_backward(optimizer)
        for step in range(3):
            loss(model, step, split=True).backward()
            assert all(param.grad is None for param in model.parameters()) == early
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(model.parameters(), optimizer))
    assert_same_bits(*results)


def count_collectives(name, layers, on, **options):
    model = nn.Sequential(*(nn.Linear(4, 3 + layer, bias=name != "Muon") for layer in range(layers))).double()
    fully_shard(model, mesh=on)
    optimizer = rule(name, model.parameters(), **options)
    before = collectives_so_far()
    feed(model.parameters(), optimizer, range(2))
    return (collectives_so_far() - before) / 2


COLLECTIVES = [
    ("AdamW", {}, 0),
    ("AdamW", {"max_grad_norm": 1.0}, 1),
    ("Lamb", {}, 1),
    ("Prodigy", {}, 1),
    ("Adafactor", {}, 3),
    ("Muon", {}, 4),  # the check of the gradients, the norms, and the matrices there and back
]


@pytest.mark.parametrize(("name", "options", "expected"), COLLECTIVES)
@on_ranks(4)
def test_collectives_do_not_grow_with_the_number_of_tensors(name, options, expected):
    for on in (mesh(), mesh(2, 2)):
        assert [count_collectives(name, layers, on, **options) for layers in (1, 12)] == [expected] * 2


@pytest.mark.parametrize("lacking", ["one", "all"])
@pytest.mark.parametrize("at_step", [0, 2])
@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "Muon", "Prodigy", "AdamW"])
@on_ranks(4)
def test_all_ranks_refuse_if_they_disagree_on_gradients(name, at_step, lacking):
    """The last rank lacks gradients. Half of the ranks share no shard with it, and hear of it all the same."""
    model, twin = (sharded(network(bias=False), mesh(2, 2)) for _ in range(2))
    options = {"max_grad_norm": 1.0} if name == "AdamW" else {}
    optimizer, undisturbed = (rule(name, each.named_parameters(), **options) for each in (model, twin))
    feed(model.parameters(), optimizer, range(at_step))
    before = snapshot(model.parameters(), optimizer)
    give_gradients(model.parameters(), 9)
    if dist.get_rank() == 3:
        (model if lacking == "all" else model[5]).zero_grad()
    culprit = "0.weight" if lacking == "all" else "5.weight"
    with pytest.raises(RuntimeError, match=f"{name}: parameter '{culprit}' .* has a gradient on some of the ranks"):
        optimizer.step()
    assert_same_bits(snapshot(model.parameters(), optimizer), before)
    feed(model.parameters(), optimizer, range(at_step, 3))
    feed(twin.parameters(), undisturbed, range(3))
    assert_same_bits(snapshot(model.parameters(), optimizer), snapshot(twin.parameters(), undisturbed))


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "Muon", "Prodigy"])
@on_ranks(2)
def test_a_parameter_without_a_gradient_on_any_rank_is_left_alone(name):
    model, single = sharded(network(bias=False)), network(bias=False)
    for each in (model, single):
        optimizer = rule(name, each.parameters())
        optimizer.step()
        feed(list(each.parameters())[1:], optimizer, range(3))
        assert each[0].weight not in optimizer.state
    ends = [list(each.parameters())[1:] for each in (model, single, network(bias=False))]
    assert_same_path(*ends, 1e-9)
