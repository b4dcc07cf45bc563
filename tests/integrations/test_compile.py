"""`torch.compile` of the step, of a whole training step and of a model that steps in backward."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim.lr_scheduler import ExponentialLR

from optdsl.optim import AdamW, step_in_backward
from tests.integrations.stacks import STACKS, backends_used
from tests.support.same_bits import assert_same_bits

BATCHES = torch.randn(8, 4, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def compiler():
    """Traces forward and backward as Inductor's front end does, then runs torch's own operations: the same bits."""
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def trained(make, compiled=None, compiler=None, early=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = make(model.parameters())
    scheduler = ExponentialLR(optimizer, 0.9)
    if early:
        step_in_backward(optimizer)

    def maybe_compiled(name, function):
        return torch.compile(function, backend=compiler) if name == compiled else function

    forward, step = maybe_compiled("model", model), maybe_compiled("step", optimizer.step)

    def training_step(batch):
        optimizer.zero_grad()
        (forward(batch) - batch[:, :2]).square().mean().backward()
        step()

    training_step = maybe_compiled("all", training_step)
    for index, batch in enumerate(BATCHES):
        # Two steps settle what Dynamo sees. A new rate, a new count or the end of a period must not.
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            training_step(batch)
        scheduler.step()
    assert all(param.grad is None for param in model.parameters()) == early
    assert backends_used(optimizer) == {"c"}
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("compiled", ["step", "all"])
@pytest.mark.parametrize("stack", STACKS)
def test_equals_the_plain_step_without_recompiling(stack, compiled, compiler):
    assert_same_bits(trained(STACKS[stack], compiled, compiler), trained(STACKS[stack]))
    assert (compiler.frame_count > 0) == (compiled == "all")


def test_a_tensor_as_the_rate(compiler):
    def make(params):
        return AdamW(params, lr=torch.tensor(0.01))

    assert_same_bits(trained(make, "all", compiler), trained(make))


@pytest.mark.parametrize("compiled", ["model", "all"])
def test_step_in_backward(compiled, compiler):
    assert_same_bits(trained(AdamW, compiled, compiler, early=True), trained(AdamW))
    assert compiler.frame_count > 0
