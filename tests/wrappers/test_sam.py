"""SAM against pytorch-optimizer's and its definition, and what becomes of the weights when a step goes wrong."""

import copy
import doctest
import pickle
import warnings

import pytest
import torch

from optdsl import optim
from optdsl.optim import SAM, SGD, AdamW, AdamWScheduleFree, Combined, Lion, Lookahead, Scout
from tests.runtime.test_whole import MOMENTS, ctrl_c_raises, interrupted  # noqa: F401
from tests.support.same_bits import assert_same_bits
from tests.wrappers.helpers import copies, make_params, params_of, through_file


def closure_of(optimizer, step=0):
    """Its curvature is large, so the second gradient is far from the first."""

    def closure():
        loss = sum((3 * param + step).sin().abs().square().sum() for param in params_of(optimizer))
        loss.backward()
        return loss

    return closure


def with_closure_only(optimizer, closure):
    optimizer.step(closure)


def after_backward(optimizer, closure):
    closure()
    optimizer.step(closure)
    optimizer.zero_grad()


def in_two_steps(optimizer, closure):
    closure()
    optimizer.first_step(zero_grad=True)
    closure()
    optimizer.second_step(zero_grad=True)


def run(optimizer, steps, loop=with_closure_only):
    for step in steps:
        loop(optimizer, closure_of(optimizer, step))
    return params_of(optimizer)


def everything(optimizer):
    return copy.deepcopy([[param.detach() for param in params_of(optimizer)], optimizer.state_dict()])


def theirs(params, base, **kwargs):
    return pytest.importorskip("pytorch_optimizer").SAM(params, base, **kwargs)


@pytest.mark.parametrize("loop", [with_closure_only, after_backward, in_two_steps])
@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize("settings", [{}, {"rho": 0.7, "adaptive": True}], ids=["defaults", "adaptive"])
def test_equals_pytorch_optimizers(settings, backend, loop):
    def groups():
        params = make_params(torch.float64)
        return [{"params": params[:2]}, {"params": params[2:3], "rho": 0.3}, {"params": params[3:], "adaptive": True}]

    ours = SAM(SGD(groups(), lr=0.02, momentum=0.9, backend=backend), **settings)
    expected = run(theirs(groups(), torch.optim.SGD, lr=0.02, momentum=0.9, **settings), range(6), after_backward)
    # The package adds up the norm in float32.
    torch.testing.assert_close(run(ours, range(6), loop), expected, rtol=0, atol=1e-6)
    plain = run(
        SGD(groups(), lr=0.02, momentum=0.9), range(6), lambda base, closure: (base.zero_grad(), base.step(closure))
    )
    assert all((one - other).norm() > 1e-4 for one, other in zip(expected, plain, strict=True))


@pytest.mark.parametrize("backend", ["eager", "c"])
@pytest.mark.parametrize(("adaptive", "maximize"), [(False, False), (True, False), (False, True)])
def test_the_perturbation_is_the_papers(adaptive, maximize, backend):
    params = make_params(torch.float64)
    optimizer = SAM(SGD(params, maximize=maximize, backend=backend), 0.3, adaptive)
    closure_of(optimizer)()
    params[1].grad, start = None, copies(params)
    pairs = [(p.detach().abs() if adaptive else 1, 0 * p if p.grad is None else p.grad.clone()) for p in params]
    length = torch.cat([(scale * g).flatten() for scale, g in pairs]).norm() * (-1 if maximize else 1)
    expected = [p + 0.3 * scale**2 * g / length for p, (scale, g) in zip(start, pairs, strict=True)]
    optimizer.first_step()
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-12)
    assert_same_bits(params[0].grad, pairs[0][1])


def test_a_rho_of_the_bases_own_is_not_taken_for_the_distance():
    def make(rho):
        params = make_params()
        base = Combined(optim.Adadelta(params[:2]), torch.optim.SGD([{"params": params[2:], **rho}]))
        closure_of(optimizer := SAM(base, rho=0.0))()
        optimizer.first_step()
        return [torch.equal(p, start) for p, start in zip(params, make_params(), strict=True)]

    assert make({}) == [True] * 4 and make({"rho": 0.1}) == [True, True, False, False]


FORMATS = {
    "float32": (torch.float32, {}),
    "complex": (torch.complex64, {}),
    "stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
    "kahan": (torch.float16, {"rounding": "kahan"}),
}


@pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)
def test_the_base_steps_from_exactly_the_weights_that_it_left(dtype, options):
    optimizer, plain = (AdamW(make_params(dtype), lr=0.01, backend="eager", **options) for _ in range(2))
    optimizer = SAM(optimizer, rho=0.5)
    for step in range(3):
        closure_of(plain, step)()
        for param, twin in zip(params_of(optimizer), params_of(plain), strict=True):
            param.grad = twin.grad.clone()
        optimizer.first_step()
        assert not torch.equal(params_of(optimizer)[0], params_of(plain)[0])
        optimizer.second_step()
        plain.step()
    assert_same_bits(everything(optimizer.base_optimizer), everything(plain))


def test_a_perturbation_below_the_weights_spacing_survives_on_average():
    param = torch.ones(40_000, dtype=torch.bfloat16, requires_grad=True)
    optimizer, masks = SAM(SGD([param], lr=0.0, rounding="stochastic", backend="eager"), rho=0.2), []
    for _ in range(2):
        param.grad = torch.ones_like(param)
        optimizer.first_step()
        assert (param.double() - 1).mean().item() == pytest.approx(0.2 / 200, rel=0.06)
        masks.append(param > 1)
        optimizer.second_step()
    assert not torch.equal(*masks)


def test_the_closure_and_the_gradients():
    optimizer, calls = SAM(torch.optim.SGD(make_params(), lr=0.1)), []

    def closure():
        calls.append((torch.is_grad_enabled(), params_of(optimizer)[0].grad is None))
        closure_of(optimizer)()
        return len(calls)

    with torch.no_grad():
        assert optimizer.step(closure) == 1 and calls == [(True, True)] * 2
    assert all(param.grad is None for param in params_of(optimizer))
    closure_of(optimizer)()
    assert optimizer.step(closure) == 3 and len(calls) == 3


@pytest.mark.parametrize("failing_call", [1, 2])
def test_a_closure_that_raises_changes_nothing(failing_call):
    optimizer, unbroken = (SAM(AdamW(make_params(), lr=0.1)) for _ in range(2))
    run(optimizer, range(2))
    before, calls = everything(optimizer), []

    def closure():
        calls.append(closure_of(optimizer, 7)())
        if len(calls) == failing_call:
            raise MemoryError

    with pytest.raises(MemoryError):
        optimizer.step(closure)
    assert_same_bits(everything(optimizer), before)
    assert_same_bits(run(optimizer, range(2, 4)), run(unbroken, range(4)))


def test_a_base_that_refuses_changes_nothing():
    optimizer = SAM(AdamWScheduleFree(make_params(), backend="eager"))
    run(optimizer, range(2))
    optimizer.eval()
    before = everything(optimizer)
    for loop in (with_closure_only, in_two_steps):
        with pytest.raises(RuntimeError, match="eval mode"):
            run(optimizer, [2], loop)
        assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("base", [AdamW, torch.optim.AdamW], ids=["generated", "torch"])
def test_an_interrupted_step_is_whole_or_nothing(base):
    def outcome(at):
        optimizer = SAM(base(make_params(shapes=[(2, 3), (4,)]), lr=0.1))
        run(optimizer, range(1))
        events = at is not None and interrupted(lambda: run(optimizer, [1]), at)
        return everything(optimizer), events

    outcome(-1)  # the first run compiles
    (nothing, _), (whole, events) = outcome(None), outcome(-1)
    seen = set()
    for at in range(1, events, 1 + events // (2 * MOMENTS)):
        found, _ = outcome(at)
        seen.add(is_whole := found[1]["param_groups"][0]["wrapper_steps"] == 2)
        assert_same_bits(found, whole if is_whole else nothing, f"at {at}")
    assert seen == {False, True}


def test_a_loss_scaler_skips_a_step_that_overflowed():
    optimizer, plain = (SAM(AdamW(make_params(), lr=0.1)) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for factor in (1.0, torch.inf, 1.0):
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(factor * sum((3 * p).sin().abs().square().sum() for p in params_of(optimizer))).backward()
            if _ == 0:
                optimizer.first_step()
                assert all(param.isfinite().all() for param in params_of(optimizer))
        scaler.step(optimizer)
        optimizer.restore_weights()
        scaler.update()
    torch.testing.assert_close(params_of(optimizer), run(plain, [0, 0]))


STACKS = {
    "torch": lambda: SAM(torch.optim.AdamW(make_params(), lr=0.1)),
    "stochastic": lambda: SAM(AdamW(make_params(torch.bfloat16), lr=0.1, rounding="stochastic", backend="eager")),
    "around Scout": lambda: SAM(Scout(Lion(make_params(), lr=0.1), 0.1, 2)),
    "around Combined": lambda: SAM(
        Combined(Lookahead(Lion(make_params(), lr=0.1), 0.5, 2), AdamW(make_params(seed=1)))
    ),
}


@pytest.mark.parametrize("route", ["checkpoint", "pickle", "deepcopy"])
@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_resuming_is_bit_for_bit(make, route):
    optimizer = make()
    optimizer.rho, optimizer.adaptive = 0.4, True
    run(optimizer, range(3))
    if route == "checkpoint":
        resumed = make()
        for param, saved in zip(params_of(resumed), params_of(optimizer), strict=True):
            param.data.copy_(saved)
        resumed.load_state_dict(through_file(optimizer.state_dict()))
    else:
        resumed = pickle.loads(pickle.dumps(optimizer)) if route == "pickle" else copy.deepcopy(optimizer)
    for each in (optimizer, resumed):
        run(each, range(3, 6))
    assert_same_bits(everything(resumed), everything(optimizer))
    assert resumed.param_groups[0] is resumed.base_optimizer.param_groups[0]
    assert resumed.state is resumed.base_optimizer.state


def test_a_checkpoint_of_pytorch_optimizers_goes_on():
    reference = theirs(make_params(torch.float64), torch.optim.AdamW, lr=0.01, rho=0.3, adaptive=True)
    ours = SAM(AdamW(copies(run(reference, range(3), after_backward))))
    ours.load_state_dict(through_file(reference.state_dict()))
    torch.testing.assert_close(run(ours, range(3, 6)), run(reference, range(3, 6), after_backward), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"wrapper_rho": -1}, "wrapper_rho"), ({"wrapper_format": "SAM/2"}, "upgrade"), ({"params": [0]}, "group 0")],
)
def test_a_refused_checkpoint_changes_nothing(keys, message):
    run(optimizer := SAM(AdamW(make_params()), rho=0.2), range(2))
    before, saved = everything(optimizer), SAM(AdamW(make_params())).state_dict()
    saved["param_groups"][0] |= keys
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same_bits(everything(optimizer), before)


def test_schedulers_and_hooks_see_each_step_once():
    optimizer, seen = SAM(torch.optim.SGD(make_params(), lr=0.1)), []
    optimizer.register_step_post_hook(lambda *_: seen.append(optimizer.base_optimizer.param_groups[0]["lr"]))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with warnings.catch_warnings(action="error"):
        for loop in (in_two_steps, with_closure_only):
            run(optimizer, [0], loop)
            scheduler.step()
    assert seen == [0.1, 0.05] and not hasattr(optimizer, "eval")


def test_what_must_wait_while_the_weights_are_perturbed():
    optimizer = SAM(AdamWScheduleFree(make_params(), backend="eager"))
    before = everything(optimizer)
    closure_of(optimizer)()
    optimizer.first_step()
    for action in (
        optimizer.first_step,
        optimizer.state_dict,
        optimizer.eval,
        lambda: optimizer.step(closure_of(optimizer)),
        lambda: optimizer.load_state_dict(before[1]),
        lambda: copy.deepcopy(optimizer),
    ):
        with pytest.raises(RuntimeError, match=r"restore_weights\(\)"):
            action()
    optimizer.restore_weights()
    with pytest.raises(RuntimeError, match="needs a second gradient"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda p: SAM(p, torch.optim.SGD, lr=0.1), TypeError, r"write SAM\(SGD\(params, \.\.\.\)"),
        (lambda p: SAM(p, base_optimizer=AdamW), TypeError, r"write SAM\(AdamW\("),
        (lambda p: SAM(SGD(p), use_gc=True), TypeError, "it takes base_optimizer, rho, adaptive"),
        (lambda p: SAM(SGD(p), rho=-0.1), ValueError, "rho must be"),
        (lambda p: SAM(SGD(p), adaptive="no"), ValueError, "adaptive must be"),
        (lambda p: run(SAM(SGD([{"params": p, "rho": "0.1"}])), [0]), ValueError, "rho of group 0"),
        (lambda p: SAM(Lookahead(torch.optim.LBFGS(p))), ValueError, "LBFGS needs to call the closure"),
        (lambda p: Lookahead(SAM(SGD(p))), ValueError, "outermost"),
        (lambda p: Combined(SAM(SGD(p))), ValueError, "outermost"),
        (lambda p: optim.step_in_backward(SAM(SGD(p))), ValueError, "two gradients"),
        (lambda p: (optim.step_in_backward(base := SGD(p)), run(SAM(base), [0])), RuntimeError, "step_in_backward"),
    ],
)
def test_what_cannot_work_is_refused(action, error, message):
    with pytest.raises(error, match=message):
        action(params := make_params())
    assert_same_bits(params, make_params())


def test_the_second_pass_sees_the_perturbed_weights_within_one_autocast_block():
    weight, outputs = torch.ones(1, 1, requires_grad=True), []

    def closure():
        outputs.append(torch.nn.functional.linear(torch.ones(1), weight))
        outputs[-1].backward()

    with torch.autocast("cpu", torch.bfloat16):
        SAM(torch.optim.SGD([weight], lr=0.25), rho=0.5).step(closure)
        closure()
    assert [output.item() for output in outputs] == [1.0, 1.5, 0.75]


def test_a_compiled_step():
    optimizer, plain = (SAM(AdamW(make_params(), lr=0.1)) for _ in range(2))
    step = torch.compile(optimizer.step, backend="eager")
    assert_same_bits(run(optimizer, range(2), lambda _, closure: step(closure)), run(plain, range(2)))


def test_the_example():
    example = doctest.DocTestParser().get_doctest(SAM.__doc__, {"SAM": SAM, "torch": torch}, "SAM", None, None)
    assert doctest.DocTestRunner().run(example) == (0, 4)


def test_gradients_that_were_zeroed_in_place_are_computed_anew():
    w = torch.tensor([3.0, -4.0], requires_grad=True)
    w.grad = torch.zeros(2)
    SAM(torch.optim.SGD([w], lr=0.1), rho=5.0).step(lambda: w.square().sum().backward())
    torch.testing.assert_close(w.detach(), torch.tensor([1.8, -2.4]))
