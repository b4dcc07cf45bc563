"""A step that runs later than the host issued it: behind in a stream, or replayed from a CUDA graph."""

from functools import partial

import pytest
import torch

from optdsl.optim import SGD, AdamW, Lamb, Prodigy
from optdsl.runtime.step import stepper
from tests.support.same_bits import assert_same_bits
from tests.triton import graphs
from tests.triton.problem import DEVICES, INTERPRETER, give_gradients, parameters, random, result

SHAPES = [(4, 8), (5,)]
on_each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def leave_tensors_unread(request, monkeypatch):
    """In the model of a stream, a tensor `lr` on the CPU stands for one on a device. A GPU needs no such patch."""
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("device") == "cpu":
        monkeypatch.setattr(stepper, "Reader", partial(stepper.Reader, keep_tensors=True))


def warmed_up(cls, device, dtype=torch.float32, **options):
    lr = torch.tensor(0.1, device=device)
    optimizer = cls(random(SHAPES, 0, dtype, device), lr=lr, backend="triton", **options)
    give_gradients(optimizer, 0)
    optimizer.step()
    return optimizer


def step_with(optimizer, step):
    give_gradients(optimizer, step)
    optimizer.param_groups[0]["lr"].fill_(0.1 / step)
    optimizer.step()


def replay_with(graph, gradients, optimizer, step):
    give_gradients(optimizer, step)
    torch._foreach_copy_(gradients, [param.grad for param in parameters(optimizer)])
    optimizer.param_groups[0]["lr"].fill_(0.1 / step)
    graph.replay()


def captured(optimizer, device):
    give_gradients(optimizer, 99)  # at new addresses, as after `zero_grad`
    return graphs.capture(optimizer.step, device), [param.grad for param in parameters(optimizer)]


def assert_replays_equal_steps(cls, device, forget=False, **options):
    ours, ordinary = (warmed_up(cls, device, **options) for _ in range(2))
    if forget:
        ours.load_state_dict(ours.state_dict())
        ours.param_groups[0]["lr"] = torch.tensor(0.1, device=device)
    graph, gradients = captured(ours, device)
    assert_same_bits(result(ours), result(ordinary))
    for step in range(1, 4):
        step_with(ordinary, step)
        if step == 2:  # it has other gradients, and must leave the graph's tables alone
            step_with(ours, step)
        else:
            replay_with(graph, gradients, ours, step)
        assert_same_bits(result(ours), result(ordinary))


@on_each_device
@pytest.mark.parametrize(
    ("cls", "options"),
    [(AdamW, {"dtype": torch.bfloat16, "rounding": "stochastic"}), (Lamb, {"max_grad_norm": 1.0})],
    ids=["AdamW", "Lamb"],
)
def test_replays_equal_ordinary_steps_as_lr_changes(cls, options, device):
    assert_replays_equal_steps(cls, device, **options)


@on_each_device
def test_a_capture_that_has_to_make_its_tables(device):
    assert_replays_equal_steps(AdamW, device, forget=True)


@pytest.mark.gpu
def test_replays_carry_shared_state():
    assert_replays_equal_steps(Prodigy, "cuda", d0=1e-2)


@on_each_device
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_before_any_step_is_refused(device):
    optimizer = AdamW(random(SHAPES, 0, device=device), backend="triton")
    give_gradients(optimizer, 0)
    with pytest.raises(RuntimeError, match="one ordinary step"):
        graphs.capture(optimizer.step, device)
    assert not optimizer.state


@on_each_device
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_that_would_create_state_is_refused(device):
    first, thawed = random(SHAPES, 0, device=device)
    optimizer = AdamW([first, thawed], backend="triton")
    first.grad = torch.ones_like(first)
    optimizer.step()
    thawed.grad = torch.ones_like(thawed)
    with pytest.raises(RuntimeError, match="one ordinary step"):
        graphs.capture(optimizer.step, device)
    assert thawed not in optimizer.state


def run_ahead(device, hold_back):
    """Issues steps with other gradients and rates while `hold_back` keeps the device from running any."""
    optimizer = SGD(random(SHAPES, 0, device=device), lr=0.1, momentum=0.5, backend="triton")
    batches = [random(SHAPES, step, device=device) for step in range(1, 5)]

    def issue(steps):
        for step in steps:
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            for param, gradient in zip(parameters(optimizer), batches[step], strict=True):
                param.grad = gradient
            optimizer.step()

    issue([0])
    hold_back(partial(issue, [1, 2, 3]))
    return result(optimizer)


@INTERPRETER
def test_the_host_may_run_ahead_of_a_model_stream():
    def hold_back(issue):
        stream = graphs.Stream()
        with stream.recording():
            issue()
        stream.replay()

    assert_same_bits(run_ahead("cpu", hold_back), run_ahead("cpu", lambda issue: issue()))


@pytest.mark.gpu
def test_the_host_may_run_ahead_of_the_device():
    def hold_back(issue):
        torch.cuda._sleep(10**9)  # clock cycles
        issue()

    assert_same_bits(run_ahead("cuda", hold_back), run_ahead("cuda", lambda issue: issue()))
