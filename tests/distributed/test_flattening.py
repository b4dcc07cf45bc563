"""FSDP1 and `ZeroRedundancyOptimizer`: what they hide from a rule is refused or pointed out, and the rest is exact."""

import copy
import gc
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer

from optdsl.optim import AdamW, Combined, Lamb, Lookahead, Muon, Prodigy, Scout
from tests.distributed.problem import assert_same_path, feed, loss, mesh, network, rule, train
from tests.distributed.ranks import on_ranks
from tests.support.same_bits import assert_same_bits

BOTH_FORMS = pytest.mark.parametrize("use_orig_params", [False, True])


def fsdp1(use_orig_params, strategy="FULL_SHARD", **options):
    options |= {"use_orig_params": use_orig_params, "sharding_strategy": ShardingStrategy[strategy]}
    policy = ModuleWrapPolicy([torch.nn.Linear])
    return FullyShardedDataParallel(network(), auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def combined(params, second=AdamW, max_grad_norm=None, **options):
    params = list(params)
    members = AdamW(params[: len(params) // 2], **options), second(params[len(params) // 2 :], **options)
    return Combined(*members, max_grad_norm=max_grad_norm)


def scout(params, sync_period=3):
    return Scout(AdamW(params), 0.1, sync_period)


def clipped(params, **options):
    return AdamW(params, eps=1.0, max_grad_norm=0.1, **options)  # without a large `eps`, Adam would hide the factor


def assert_exact(model, make, **options):
    single = network()
    train(model, make(model.parameters(), **options), range(4), split=True)
    train(single, make(single.parameters()), range(4))
    with FullyShardedDataParallel.summon_full_params(model):
        weights = {name: param.detach().clone() for name, param in model.named_parameters()}
    weights = [weights[name] for name, _ in single.named_parameters()]
    assert_same_path(weights, single.parameters(), network().parameters(), 1e-9)


def assert_refused(model, optimizer, cause):
    loss(model, 0, split=True).backward()
    before = [param.detach().clone() for param in model.parameters()]
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{cause}.* FSDP1 .* FSDP2"):
            optimizer.step()
    assert_same_bits([param.detach() for param in model.parameters()], before)
    assert not optimizer.state_dict()["state"]


@BOTH_FORMS
@on_ranks(2)
def test_what_needs_more_than_a_shard_is_refused(use_orig_params):
    for make, cause in [
        (Lamb, "norm"),
        (partial(Lamb, process_group=dist.group.WORLD), "norm"),
        (partial(rule, "Adafactor"), "shape"),
        (partial(rule, "MARS"), "shape"),
        (Prodigy, "whole model"),
        (clipped, "max_grad_norm"),
        (scout, "coherence"),
        (partial(combined, max_grad_norm=1.0), "max_grad_norm"),
        (partial(combined, second=clipped), "max_grad_norm"),
        (partial(combined, second=Lamb), "norm"),
        (lambda params: Lookahead(Lamb(params)), "norm"),
    ]:
        model = fsdp1(use_orig_params)
        assert_refused(model, make(model.parameters()), cause)
    with pytest.raises(ValueError, match=r"ndim >= 2.*FSDP1 flattens.*FSDP2"):
        Muon(model.parameters())


@BOTH_FORMS
@on_ranks(2)
def test_elementwise_work_is_exact(use_orig_params):
    for make in (AdamW, combined, lambda params: Lookahead(AdamW(params), 0.5, 2), partial(scout, sync_period=1)):
        assert_exact(fsdp1(use_orig_params), make)


@BOTH_FORMS
@on_ranks(2)
def test_sums_over_the_model_are_exact_with_a_process_group(use_orig_params):
    for make in (Prodigy, clipped, partial(combined, max_grad_norm=0.1, eps=1.0)):
        assert_exact(fsdp1(use_orig_params), make, process_group=dist.group.WORLD)


def resumed_through_fsdp1(make, use_orig_params):
    """A model with its optimizer after four steps, and a second pair that has loaded FSDP1's checkpoint of them."""
    pairs = []
    for steps in (4, 0):
        torch.manual_seed(0)
        plain = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(32, 300), torch.nn.Linear(300, 30))
        model = FullyShardedDataParallel(plain, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        config = FullOptimStateDictConfig(offload_to_cpu=False)  # with it, torch's states alias each other on the CPU
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config)
        train(model, optimizer := make(model.parameters()), range(steps))
        pairs.append((model, optimizer))
    (model, optimizer), (twin, loader) = pairs
    saved = copy.deepcopy(FullyShardedDataParallel.optim_state_dict(model, optimizer))
    twin.load_state_dict(model.state_dict())
    loader.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(twin, loader, saved))
    return pairs


@BOTH_FORMS
@on_ranks(2)
def test_a_wrapper_resumes_from_fsdp1s_checkpoint(use_orig_params):
    pairs = resumed_through_fsdp1(lambda params: Lookahead(AdamW(params), sync_period=3), use_orig_params)
    for pair in pairs:
        train(*pair, range(4, 8))
    assert_same_bits(*([param.detach() for param in model.parameters()] for model, _ in pairs))


@BOTH_FORMS
@pytest.mark.parametrize(("state_dtype", "key"), [("int8", "exp_avg_int8"), ("int4", "exp_avg-int4")])
@on_ranks(2)
def test_narrow_vectors_resume_from_fsdp1s_checkpoint(use_orig_params, state_dtype, key):
    pairs = resumed_through_fsdp1(partial(AdamW, state_dtype=state_dtype, narrow_vectors=True), use_orig_params)
    assert all("exp_avg" in entry for entry in get_optimizer_state_dict(*pairs[0])["state"].values())
    before = torch.cat([param.detach() for param in pairs[0][0].parameters()])
    for model, optimizer in pairs:
        assert any(key in entry for entry in optimizer.state_dict()["state"].values())
        train(model, optimizer, range(4, 8))
    expected, resumed = (torch.cat([param.detach() for param in model.parameters()]) for model, _ in pairs)
    assert_same_path([resumed], [expected], [before], 0.01)


@on_ranks(2)
def test_without_shards_only_flattening_is_refused():
    for make in (Lamb, partial(rule, "Adafactor"), Prodigy, clipped, scout):
        assert_exact(fsdp1(True, "NO_SHARD"), make)
    assert_exact(fsdp1(True, "NO_SHARD"), lambda params: Combined(*(Lamb([param]) for param in params)))
    for make in (Prodigy, clipped):
        assert_exact(fsdp1(False, "NO_SHARD"), make)
    model = fsdp1(False, "NO_SHARD")
    assert_refused(model, Lamb(model.parameters()), "norm")


@on_ranks(2)
def test_a_process_group_of_replicas_is_refused():
    for model in (fsdp1(True, "NO_SHARD"), fsdp1(True, "HYBRID_SHARD", device_mesh=mesh(2, 1))):
        assert_refused(model, clipped(model.parameters(), process_group=dist.group.WORLD), "max_grad_norm")


@on_ranks(2)
def test_a_sum_that_counts_ignored_parameters_on_each_rank_warns_once():
    shared = {"process_group": dist.group.WORLD}
    for make, is_frozen, count in [
        (Prodigy, False, 1),
        (clipped, False, 1),
        (partial(combined, max_grad_norm=1.0), False, 1),
        (clipped, True, 0),
        (AdamW, False, 0),
    ]:
        plain = network()
        ignored = [plain[-1].requires_grad_(not is_frozen)]
        model = FullyShardedDataParallel(plain, ignored_modules=ignored, device_id=torch.device("cpu"))
        with warnings.catch_warnings(record=True, action="always") as caught:
            train(model, make(model.parameters(), **shared), range(2))
        assert sum("FSDP1 ignores once for each rank" in str(each.message) for each in caught) == count


@on_ranks(2)
def test_clipping_that_is_turned_on_later_is_refused():
    model = fsdp1(True)
    train(model, optimizer := AdamW(model.parameters()), range(2), split=True)
    optimizer.max_grad_norm = 1.0
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        train(model, optimizer, [2], split=True)


@on_ranks(2)
def test_shards_are_known_after_the_heap_is_frozen():
    model = fsdp1(True)
    gc.freeze()
    try:
        assert_refused(model, Lamb(model.parameters()), "norm")
    finally:
        gc.unfreeze()


@on_ranks(2)
def test_a_layer_inside_zero_is_refused_a_sum_over_one_share():
    for make, is_refused in [
        (lambda groups, **_: scout(groups, 2), True),
        (lambda groups, **_: Combined(AdamW(groups), max_grad_norm=1.0), True),
        (lambda groups, **_: Combined(AdamW(groups, process_group=dist.group.WORLD), max_grad_norm=1.0), False),
        (lambda groups, **_: Lookahead(Prodigy(groups, max_grad_norm=1.0)), False),
    ]:
        model = network()
        refusal = pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer shows each rank only a share")
        with refusal if is_refused else warnings.catch_warnings(action="error"):
            feed(model.parameters(), ZeroRedundancyOptimizer(model.parameters(), make), range(2))
        assert torch.equal(model[3].weight, network()[3].weight) == is_refused
