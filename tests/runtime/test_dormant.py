"""What `model.parameters()` holds beside trainable weights: lazy modules and frozen quantised weights."""

import copy

import pytest
import torch

from optdsl import optim
from tests.runtime.helpers import make_params
from tests.support.same_bits import assert_same_bits

MAKERS = {
    "AdamW": optim.AdamW,
    "Adafactor": optim.Adafactor,
    "Muon": optim.Muon,
    "Prodigy": optim.Prodigy,
    "AdamWScheduleFree": optim.AdamWScheduleFree,
    "Lookahead": lambda params, **options: optim.Lookahead(optim.Lamb(params, **options), 0.5, 2),
    "Scout": lambda params, **options: optim.Scout(optim.Lamb(params, **options), 0.1, 2),
}
every_optimizer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def matrices():
    return make_params([(5, 7), (3, 4)])


def exercise(optimizer):
    for _ in range(2):
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if hasattr(optimizer, "eval"):
            optimizer.eval()
            optimizer.train()
        optimizer.step()


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
def test_frozen_quantised_weights_are_left_alone(make, dtype):
    frozen = torch.nn.Parameter(torch.ones(6).to(dtype), requires_grad=False)
    optimizer = make([frozen, *(params := matrices())], backend="eager", max_grad_norm=1.0)
    exercise(optimizer)
    exercise(make(expected := matrices(), backend="eager", max_grad_norm=1.0))
    assert_same_bits(params, expected)
    assert frozen.float().tolist() == [1.0] * 6 and "left alone: 1 tensor" in optimizer.explain()

    frozen.grad = torch.ones(6).to(dtype)
    with pytest.raises(ValueError, match=f"parameter 0 .* has dtype {dtype}"):
        optimizer.step()
    assert_same_bits(params, expected)


@every_optimizer
def test_a_lazy_module_may_run_after_the_optimizer_is_made(make):
    def train(layer):
        optimizer = make([layer.weight, *matrices()], backend="eager")
        assert "left alone" in optimizer.explain() or not torch.nn.parameter.is_lazy(layer.weight)
        exercise(optimizer)
        layer(torch.ones(4))
        with torch.no_grad():
            layer.weight.copy_(matrices()[1])
        layer.weight.grad = matrices()[1].grad
        exercise(optimizer)
        return optimizer.param_groups[0]["params"]

    eager_layer = torch.nn.Linear(4, 3, bias=False)
    eager_layer.weight.data.copy_(matrices()[1])
    assert_same_bits(train(torch.nn.LazyLinear(3, bias=False)), train(eager_layer))


def test_state_for_a_lazy_module_that_has_not_run():
    saver = optim.AdamW(matrices()[:1], backend="eager")
    saver.step()
    with pytest.raises(ValueError, match="load the model's weights first"):
        optim.AdamW([torch.nn.LazyLinear(3).weight]).load_state_dict(saver.state_dict())
