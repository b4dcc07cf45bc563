"""Which back end runs, what happens when one cannot, and what `explain()` says of it."""

import copy
import importlib
import sys
import warnings

import pytest
import torch

from optdsl.optim import SGD, Adafactor, AdamW, Lion
from optdsl.runtime.c import launcher
from tests.runtime.helpers import assert_a_correct_step, make_params

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"), reason="needs Triton's interpreter"
)


@pytest.mark.parametrize(
    ("options", "backend", "reason"),
    [
        ({}, "c", "the default on cpu"),
        ({"use_triton": False}, "c", "the default on cpu"),
        ({"foreach": True, "capturable": True, "fused": False}, "c", "the default on cpu"),
        ({"backend": "c"}, "c", "backend='c'"),
        ({"backend": "eager"}, "eager", "backend='eager'"),
        pytest.param({"backend": "triton"}, "triton", "backend='triton'", marks=interpreted),
        pytest.param({"use_triton": True}, "triton", "use_triton=True", marks=interpreted),
    ],
)
def test_the_choice(options, backend, reason):
    optimizer = Lion(make_params(), **options)
    assert optimizer.backends_used == set()
    assert_a_correct_step(optimizer, {backend})
    assert f"{backend}: 2 tensors of group 0 on cpu, 44 elements ({reason})" in optimizer.explain()
    assert not options.keys() & (optimizer.defaults.keys() | optimizer.state_dict()["param_groups"][0].keys())


@pytest.mark.gpu
@pytest.mark.parametrize(("use_triton", "backend"), [(None, "triton"), (True, "triton"), (False, "eager")])
def test_the_choice_on_a_gpu(use_triton, backend):
    assert_a_correct_step(Lion(make_params(device="cuda"), use_triton=use_triton), {backend})


@pytest.fixture(params=["missing", "old", "no interpreter"])
def no_triton(request, monkeypatch):
    """Returns the words that name the cause."""
    triton = pytest.importorskip("triton")
    if request.param == "missing":
        monkeypatch.setitem(sys.modules, "triton", None)
        return "Triton cannot be imported"
    if request.param == "old":
        monkeypatch.setattr(triton, "__version__", "3.5.1")
        return "3.6 or later is needed"
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    return "only in its interpreter"


def test_use_triton_warns_once_and_takes_the_next_best(no_triton):
    optimizer = Lion(make_params(), 0.1, (0.9, 0.99), 0.0, True)
    with pytest.warns(RuntimeWarning, match=f"{no_triton}.*Using C") as caught:
        assert_a_correct_step(optimizer, {"c"})
        assert_a_correct_step(optimizer, {"c"})
    assert len(caught) == 1 and no_triton in optimizer.explain()


def test_a_demand_that_cannot_be_met_changes_nothing(no_triton):
    optimizer = Lion(params := make_params(), backend="triton")
    with pytest.raises(RuntimeError, match=f"backend='triton' cannot run parameter 0.*{no_triton}"):
        optimizer.step()
    assert not optimizer.state and all(map(torch.equal, params, make_params()))


@pytest.fixture(params=["wrong sign", "wrong state"])
def wrong_kernel(request, monkeypatch):
    """A kernel that runs and is wrong, as after a compiler's fault. Returns the name of what it gets wrong."""
    write_numbers = launcher.CRunner.write_numbers

    def write_wrongly(runner):
        runner.inputs.gradient_factor *= -1 if request.param == "wrong sign" else 1.01
        write_numbers(runner)

    monkeypatch.setattr(launcher.CRunner, "write_numbers", write_wrongly)
    monkeypatch.setattr("optdsl.runtime.step.backend_choice.BackendChooser._proved", set())
    return "p" if request.param == "wrong sign" else "exp_avg"


def test_a_wrong_kernel_never_touches_the_weights(wrong_kernel):
    words = f"failed its self-check: it disagrees with eager on '{wrong_kernel}'"
    with pytest.warns(RuntimeWarning, match=f"{words}. Using eager"):
        assert_a_correct_step(Lion(make_params()), {"eager"})
    with pytest.raises(RuntimeError, match=words):
        Lion(make_params(), backend="c").step()


def test_the_self_check_is_not_blinded_by_a_warm_up(wrong_kernel):
    with pytest.raises(RuntimeError, match=f"disagrees with eager on '{wrong_kernel}'"):
        Lion(make_params(), lr=0.0, backend="c").step()


@pytest.mark.parametrize("setting", ["float64", "meta", "autocast", "inference"])
def test_global_settings_do_not_upset_a_first_step(monkeypatch, request, setting):
    monkeypatch.setattr("optdsl.runtime.step.backend_choice.BackendChooser._proved", set())
    optimizer = Lion(make_params())
    if setting == "float64":
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float64)
    contexts = {"meta": torch.device("meta"), "autocast": torch.autocast("cpu"), "inference": torch.inference_mode()}
    with contexts.get(setting, warnings.catch_warnings()):
        assert_a_correct_step(optimizer, {"c"})
    assert_a_correct_step(optimizer, {"c"})


def test_a_device_without_a_kernel():
    optimizer = AdamW(make_params(device="meta"))
    optimizer.step()
    assert optimizer.backends_used == {"eager"} and "there is no kernel for meta" in optimizer.explain()
    with pytest.raises(RuntimeError, match="C kernels run on the CPU, not on meta"):
        AdamW(make_params(device="meta"), backend="c").step()


def test_explain_before_and_after_a_step():
    weight, bias, frozen = make_params([(100, 20), (10,), (3,)])
    gaps = torch.nn.Parameter(bias.detach()[::2])
    frozen.grad = None
    optimizer = AdamW([("weight", weight), ("gaps", gaps), ("frozen", frozen.requires_grad_(False))])
    expected = """\
  group 0: lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, amsgrad=False
    weight (100, 20)
    gaps (5,)
    frozen (3,)
  c: 1 tensor of group 0 on cpu, 2,000 elements (the default on cpu)
    parameters: weight
    storage: p float32, exp_avg float32, exp_avg_sq float32
    16.00 bytes per parameter: weight 4.00, gradient 4.00, state 8.00
  eager: 1 tensor of group 0 on cpu, 5 elements (the parameter has gaps in memory)
    parameters: gaps"""
    before = optimizer.explain()
    assert before.startswith(f"AdamW, once it has gradients:\n{expected}") and not optimizer.state
    assert "left alone: 1 tensor with no gradient" in before
    gaps.grad = torch.ones(5)
    optimizer.step()
    assert optimizer.explain() == before.replace("once it has gradients", "in the last step")
    assert optimizer.backends_used == {"c", "eager"}


def test_parameters_that_share_memory_are_updated_in_turn():
    def after_two_steps(cls):
        flat = torch.arange(8.0)
        params = [torch.nn.Parameter(flat[:6]), torch.nn.Parameter(flat[3:])]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = cls(params, lr=0.1, weight_decay=0.5)
        optimizer.step()
        optimizer.step()
        return flat, optimizer

    found, optimizer = after_two_steps(SGD)
    torch.testing.assert_close(found, after_two_steps(torch.optim.SGD)[0])
    assert "shares memory" in optimizer.explain()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "cuda"}, "backend must be one of 'auto', 'eager', 'triton', 'c', but backend='cuda'"),
        ({"use_triton": "yes"}, "use_triton='yes'"),
        ({"backend": "c", "use_triton": True}, "contradicts"),
        ({"backend": "triton", "use_triton": False}, "contradicts"),
        ({"differentiable": True}, "functional"),
        ({"maximize": "no"}, "maximize='no'"),
        ({"rounding": "up"}, "rounding='up'"),
        ({"state_dtype": "int7"}, "state_dtype='int7'"),
        ({"max_grad_norm": 0}, "max_grad_norm=0"),
        ({"max_grad_norm": float("nan")}, "max_grad_norm=nan"),
        ({"process_group": "world"}, "process_group='world'"),
        ({"lr": "1e-3"}, "lr='1e-3'.*YAML"),
        ({"lr": float("nan")}, "lr=nan"),
        ({"betas": (0.9,)}, r"betas=\(0.9,\)"),
        ({"betas": ("0.9", 0.99)}, r"betas=\('0.9', 0.99\)"),
        ({"eps": None}, "eps=None"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        AdamW(make_params(), **options)


def test_a_refused_group_is_not_added():
    optimizer, group = Lion(make_params()), {"params": make_params(), "lr": -1}
    with pytest.raises(ValueError, match="lr=-1"):
        optimizer.add_param_group(group)
    assert group.keys() == {"params", "lr"}
    assert_a_correct_step(optimizer, {"c"})


@pytest.mark.parametrize("which", ["weights", "gradient", "state"])
def test_freed_storage_is_an_error_and_not_a_crash(which):
    optimizer = Lion(params := make_params())
    optimizer.step()
    tensors = {"weights": params[1], "gradient": params[1].grad, "state": optimizer.state[params[1]]["exp_avg"]}
    tensors[which].untyped_storage().resize_(0)
    first = params[0].detach().clone()
    with pytest.raises((RuntimeError, ValueError), match=r"parameter 1 .*has no storage"):
        optimizer.step()
    assert torch.equal(params[0], first)


def test_a_zero_gradient_that_has_no_memory_goes_to_eager_for_that_step():
    ours, theirs = (torch.linspace(-1, 1, 6).requires_grad_() for _ in range(2))
    optimizer, reference = AdamW([ours]), torch.optim.AdamW([theirs])
    for loss, backend in [(torch.sgn, "eager"), (torch.exp, "c")] * 2:
        for param, each in ((ours, optimizer), (theirs, reference)):
            each.zero_grad()
            loss(param).sum().backward()
            each.step()
        assert optimizer.backends_used == {backend}
    torch.testing.assert_close(ours, theirs)


def test_state_follows_its_parameter_into_another_memory_format():
    ours = torch.nn.Conv2d(3, 4, 2, bias=False)
    theirs = copy.deepcopy(ours)
    optimizers = AdamW(ours.parameters()), torch.optim.AdamW(theirs.parameters())
    for memory_format in (torch.contiguous_format, torch.channels_last):
        ours.to(memory_format=memory_format)
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            model.weight.grad = model.weight.detach().cos()
            optimizer.step()
    assert optimizers[0].backends_used == {"c"}
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("order", [1, -1])
def test_one_by_one_convolutions_beside_others_step_as_in_torch(order):
    shapes = [(130, 140, 1, 1), (4, 3, 3, 3), (200, 210, 1, 1), (200, 170), (9, 1, 1)][::order]
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]
    twins = [param.clone() for param in params]
    ours, theirs = Adafactor(params, backend="c"), torch.optim.Adafactor(twins)
    for _ in range(3):
        for param, twin in zip(params, twins, strict=True):
            param.grad = twin.grad = torch.randn(param.shape, dtype=torch.float64, generator=generator)
        ours.step()
        theirs.step()
    torch.testing.assert_close(params, twins, rtol=1e-9, atol=1e-12)
