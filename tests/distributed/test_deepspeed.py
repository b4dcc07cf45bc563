"""DeepSpeed's engines on the CPU: what they hide from a rule is refused, and the rest is exact."""

import importlib.util
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from optdsl.optim import SGD, AdamW, AdamWScheduleFree, Combined, Lamb, Lion, Lookahead, Muon, Prodigy, Scout, SophiaG
from tests.distributed.problem import assert_same_path, rule
from tests.distributed.ranks import on_ranks, stop_all
from tests.support import spec_text
from tests.support.same_bits import assert_same_bits

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs the extra `deepspeed`")
STAGES = pytest.mark.parametrize("stage", [1, 2, 3])
BF16_FLAT = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}  # with stage 1, `BF16_Optimizer`


@pytest.fixture(scope="module", autouse=True)
def _ranks_of_their_own():
    """DeepSpeed patches torch, which later tests must not see."""
    yield
    stop_all()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 1))


def one_group(model):
    return list(model.parameters())


def two_groups(model):
    return [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)]


def combined(groups, second=Lion, first=AdamW, **options):
    return Combined(first(groups[:1]), second(groups[1:]), **options)


def clipped(params, **options):
    return SGD(params, lr=0.1, max_grad_norm=0.1, **options)


def lookahead(params):
    return Lookahead(AdamW(params), 0.5, 2)


def start(make, grouping, stage, zero=(), **settings):
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": str(dist.get_rank())}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no extension to be compiled
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **dict(zero)}, **settings}
    model = network()
    return deepspeed.initialize(model=model, optimizer=make(grouping(model)), config=config)[0]


def loss(model, step, rows=slice(None)):
    inputs = torch.randn(8, 6, generator=torch.Generator().manual_seed(step))[rows].to(next(model.parameters()).dtype)
    return (model(inputs)[:, 0] - inputs[:, 0]).square().mean()


def train(engine, steps):
    for step in steps:
        engine.backward(loss(engine, step, slice(dist.get_rank(), None, 2)))
        engine.step()


def weights(engine):
    from deepspeed import zero

    with zero.GatheredParameters(list(engine.parameters())):
        return [param.detach().clone() for param in engine.parameters()]


def assert_exact(make, grouping, stage, **options):
    engine, single = start(partial(make, **options), grouping, stage), network()
    train(engine, range(4))
    optimizer = make(grouping(single))
    for step in range(4):
        loss(single, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    # The weights are float32, and Prodigy's first steps are only some thousand times their spacing.
    tolerance = 1e-2 if make is Prodigy else 1e-4
    assert_same_path(weights(engine), single.parameters(), network().parameters(), tolerance)


def assert_refused(engine, cause):
    """The optimizer's own copies are compared, since the model gets them only later."""
    wrapper = engine.optimizer
    copies = getattr(wrapper, "fp32_partitioned_groups_flat", None) or [g["params"][0] for g in wrapper.param_groups]
    before = [each.detach().clone() for each in copies]
    with pytest.raises(RuntimeError, match=f"{cause}.* DeepSpeed .* FSDP2"):
        train(engine, [0])
    assert_same_bits([each.detach() for each in copies], before)


@STAGES
@on_ranks(2)
def test_what_needs_more_than_a_buffer_is_refused(stage):
    everyone = {"process_group": dist.group.WORLD}
    for make, grouping, cause in [
        (Lamb, one_group, "norm"),
        (partial(rule, "Adafactor"), one_group, "shape"),
        (SophiaG, one_group, "update_hessian"),
        (Prodigy, one_group, "whole model"),
        (partial(Prodigy, **everyone), two_groups, "whole model"),
        (clipped, one_group, "max_grad_norm"),
        (partial(clipped, **everyone), two_groups, "max_grad_norm"),
        (lookahead, two_groups, "counts steps"),
        (lambda params: Scout(AdamW(params)), one_group, "coherence"),
        (partial(combined, max_grad_norm=1.0), two_groups, "max_grad_norm"),
        (partial(combined, second=Muon), two_groups, "shape"),
        (partial(combined, second=clipped), two_groups, "max_grad_norm"),
        (partial(combined, second=lookahead), two_groups, "counts steps"),
    ]:
        assert_refused(start(make, grouping, stage), cause)


@STAGES
@on_ranks(2)
def test_a_later_groups_variant_is_refused_before_the_first_group_moves(stage, tmp_path):
    text = """
    @rule
    def Either(p: Tensor, g: Tensor, *, lr: float = 0.1, normalised: bool = False):
        p = p - lr * (g / norm(g) if normalised else g)
    """
    either = spec_text.import_file(spec_text.write(tmp_path, text, f"rank{dist.get_rank()}.py")).Either
    assert_exact(either, two_groups, stage)
    assert_refused(start(lambda each: either([each[0], each[1] | {"normalised": True}]), two_groups, stage), "norm")


@STAGES
@on_ranks(2)
def test_elementwise_rules_are_exact(stage):
    for make in (AdamW, AdamWScheduleFree, combined, partial(combined, first=torch.optim.AdamW)):
        assert_exact(make, two_groups, stage)


@STAGES
@on_ranks(2)
def test_one_group_is_a_whole_step(stage):
    assert_exact(lookahead, one_group, stage)
    for make in (clipped, Prodigy):
        assert_exact(make, one_group, stage, process_group=dist.group.WORLD)


@on_ranks(2)
def test_a_group_that_zero_3_cuts_up_is_not_a_whole_step():
    assert_refused(start(lookahead, one_group, 3, {"sub_group_size": 10}), "counts steps")


@STAGES
@on_ranks(2)
def test_combined_resumes_bit_for_bit(stage, tmp_path):
    unbroken, resumed = (start(partial(combined, first=torch.optim.AdamW), two_groups, stage) for _ in range(2))
    train(unbroken, range(2))
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for engine in (unbroken, resumed):
        train(engine, range(2, 4))
    assert_same_bits(weights(resumed), weights(unbroken))


@on_ranks(2)
def test_the_16_bit_wrappers_that_flatten():
    assert_refused(start(Lamb, two_groups, 1, **BF16_FLAT), "norm")
    assert_refused(start(clipped, two_groups, 1, **BF16_FLAT), "max_grad_norm")
    for make in (lookahead, combined, partial(clipped, process_group=dist.group.WORLD)):  # it steps all groups at once
        train(engine := start(make, two_groups, 1, **BF16_FLAT), range(2))
        assert type(engine.optimizer).__name__ == "BF16_Optimizer"

    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
    from deepspeed.runtime.fp16.loss_scaler import LossScaleConfig

    scaling = LossScaleConfig(torch.float16, False, 1.0, None)
    with pytest.raises(RuntimeError, match=r"DeepSpeed flattens.*FSDP2"):  # its constructor takes a step
        FP16_Optimizer(Lamb(network().half().parameters()), engine, loss_scale_config=scaling)


@on_ranks(2)
def test_without_zero_every_rule_runs():
    for make in (Lamb, Prodigy, clipped, lookahead):
        assert_exact(make, two_groups, 0)
        train(engine := start(make, two_groups, 0, bf16={"enabled": True}), range(2))
        assert type(engine.optimizer).__name__ == "FP16_UnfusedOptimizer"


@STAGES
@on_ranks(2)
def test_other_weights_do_not_reach_the_model_and_say_so(stage):
    train(engine := start(AdamWScheduleFree, two_groups, stage), range(2))
    with pytest.warns(UserWarning, match=r"eval\(\) does not change the model's weights"):
        engine.basic_optimizer.eval()
    train(engine := start(lookahead, one_group, stage), range(3))
    with pytest.warns(UserWarning, match="slow_weights"), engine.basic_optimizer.slow_weights():
        pass
