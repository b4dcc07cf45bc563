"""A rule's arguments: the parameter, the gradient, state, the count, hyperparameters and their assertions."""

import inspect

import pytest
import torch

from optdsl.lang import Shared, rule
from optdsl.optim import OptimizerBase
from tests.support.spec_text import built, stepped, tensor, write


def test_a_rule_is_an_optimizer_class_with_its_docstring_and_signature(define):
    cls = define('''
        @rule(positional=["use_triton"])
        def R(weights, slope, *, lr=0.5, betas=(0.9, 0.99)):
            """Plain descent."""
            weights = weights - lr * betas[0] * slope
    ''')
    assert issubclass(cls, OptimizerBase) and issubclass(cls, torch.optim.Optimizer)
    assert (cls.__name__, cls.__doc__) == ("R", "Plain descent.")
    parameters = inspect.signature(cls).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["params", "lr", "betas", "use_triton"]
    assert cls([tensor([1])], 0.25, (1, 2), False).defaults["betas"] == (1, 2)
    assert stepped(cls, [1], [2], betas=(0.5,))[0].tolist() == [0.5]


def test_build_never_runs_the_spec(tmp_path):
    text = f"""
        open({str(tmp_path / "ran")!r}, "w")

        @rule
        def R(p, g):
            p -= g

        raise SystemExit
    """
    assert stepped(built(write(tmp_path, text)).R, [1], [3])[0].tolist() == [-2]
    assert not (tmp_path / "ran").exists()


def test_state_starts_at_zero_and_is_saved_under_its_name(define):
    cls = define("""
        @rule
        def R(p, g, running, step):
            p = running + 100 * step
            running = running + g
    """)
    assert stepped(cls, [7], [2])[0].tolist() == [100]
    p, optimizer = stepped(cls, [7], [2], [3])
    saved = optimizer.state_dict()["state"][0]
    assert p.tolist() == [202]
    assert {name: value.tolist() for name, value in saved.items()} == {"running": [5], "step": 2}


def test_each_parameter_counts_its_own_steps(define):
    early, late = tensor([0]), tensor([0])
    optimizer = define("@rule\ndef R(p, g, step):\n    p = step")([early, late], backend="eager")
    for p in (early, late):
        p.grad = tensor([1])
        optimizer.step()
    assert (early.item(), late.item()) == (2, 1)


def test_statements_run_in_order_and_the_gradient_is_a_copy(define):
    cls = define("""
        @rule
        def R(p, g, previous):
            g = 2 * g
            g += 1
            previous = p
            p = p + g
            p = p * previous
    """)
    p, optimizer = stepped(cls, [3], [1])
    assert (p.item(), optimizer.state[p]["previous"].item(), p.grad.item()) == (18, 3, 1)


def test_is_new_holds_in_the_step_that_creates_the_state(define):
    cls = define("""
        @rule
        def R(p, g, buffer, *, momentum=0.0):
            if momentum != 0:
                buffer = g if is_new(buffer) else momentum * buffer + g
                g = buffer
            p -= g
    """)
    p, optimizer = stepped(cls, [0], [1], [1])
    assert "buffer" not in optimizer.state[p]
    optimizer.param_groups[0]["momentum"] = 0.5
    for expected in (1, 1.5):
        optimizer.step()
        assert optimizer.state[p]["buffer"].item() == expected


def test_a_hyperparameter_can_be_asked_what_it_is(define):
    cls = define("""
        @rule
        def R(p, g, *, scale, clip=None, mode="a", flag=False, pairs=((1, 2), (3, "x"))):
            (one, two), last = pairs
            if clip is None:
                p = 0
            elif isinstance(clip, tuple):
                p = clip[-1] + len(clip)
            else:
                p = clip
            p += 10 * (mode == "b") + 20 * (mode in ("c", "d")) + 100 * flag + 1000 * (last[1] == "y")
            p *= scale * one * two
    """)
    cases = [
        ({}, 0),
        ({"clip": 3}, 3),
        ({"clip": (1, 2, 4)}, 7),
        ({"mode": "b", "flag": True}, 110),
        ({"mode": "d", "pairs": [[2, 1], [0, "y"]]}, 1020),
    ]
    for settings, expected in cases:
        assert stepped(cls, [0], [0], scale=0.5, **settings)[0].item() == expected
    with pytest.raises(TypeError, match="scale"):
        cls([tensor([0])])
    for name, value in [("pairs", (1, 2, 3)), ("pairs", (1, 2)), ("clip", "1"), ("mode", 1), ("clip", ())]:
        with pytest.raises(ValueError) as refusal:
            cls([tensor([0])], scale=1, **{name: value})
        assert f"{name}={value!r}" in str(refusal.value)


def test_a_hyperparameter_used_as_a_number_must_be_one(define):
    cls = define("@rule\ndef R(p, g, *, scale=None):\n    p = scale * g")
    assert [stepped(cls, [0], [2], scale=scale)[0].item() for scale in (3, True)] == [6, 2]
    for wrong in (None, "3", (3,)):
        with pytest.raises(ValueError, match="scale must be a number"):
            cls([tensor([0])], scale=wrong)


def test_an_assertion_that_a_step_may_reach_must_hold_from_the_start(define):
    cls = define("@rule\ndef R(p, g, step, *, clip=None):\n    if step > 1:\n        p = trust_ratio(p, g, clip)")
    assert stepped(cls, [8], [2], [2], clip=4)[0].item() == 2
    with pytest.raises(ValueError, match="clip=-1"):
        cls([tensor([0])], clip=-1)


def test_a_shape_unpacks_like_a_tuple(define):
    cls = define("@rule\ndef R(p, g):\n    rows, cols = p.shape\n    p = 100 * len(g.shape) + 10 * rows + cols")
    assert stepped(cls, [[0, 0, 0]], [[0, 0, 0]])[0].tolist() == [[213] * 3]
    with pytest.raises(ValueError, match="must have 2 dimensions"):
        cls([torch.zeros(1, 2, 3)])


def test_a_hyperparameter_without_a_default_may_follow_one_with(define):
    cls = define("@rule\ndef R(p, g, *, lr=1.0, scale):\n    p = lr * scale")
    assert stepped(cls, [0], [0], scale=3)[0].item() == 3
    with pytest.raises(TypeError, match="scale"):
        cls([tensor([0])])


def test_an_annotation_gives_a_type_that_the_default_hides(define):
    body = "    p = clip[1] if isinstance(clip, tuple) else clip"
    annotated = define(f"@rule\ndef R(p, g, *, clip: float | tuple[float, float] = 1.0):\n{body}")
    assert stepped(annotated, [0], [0], clip=(2, 3))[0].item() == 3
    with pytest.raises(ValueError, match=r"clip must be a number, but clip=\(2, 3\)"):
        define(f"@rule\ndef R(p, g, *, clip=1.0):\n{body}")([tensor([0])], clip=(2, 3))


def test_a_hyperparameter_wins_over_the_option_of_its_name(define):
    cls = define("@rule\ndef R(p, g, *, maximize=False, rounding=2.0):\n    p = g * rounding + 10 * maximize")
    assert stepped(cls, [0], [1], maximize=True, rounding=3)[0].item() == 13


def test_assertions_guard_the_constructor_and_new_groups(define):
    cls = define("""
        @rule
        def R(p, g, *, lr=0.1, betas=(0.9, 0.99), nesterov=False):
            assert lr >= 0 and 0 <= betas[0] < 1
            assert p.ndim == 1, "only vectors"
            if nesterov:
                assert betas[0] > 0
            p -= lr * g
    """)
    optimizer = cls([tensor([0])], betas=(0, 0))
    refused = {
        r"lr >= 0 must hold, but got lr=-1$": {"lr": -1},
        r"lr=nan": {"lr": float("nan")},
        r"0 <= betas\[0\] < 1 must hold, but got betas=\(1, 2\)": {"betas": (1, 2)},
        r"betas\[0\] > 0 must hold, but got .*nesterov=True": {"betas": (0, 0), "nesterov": True},
        r"only vectors, but got .*\(1, 2\)": {"params": [tensor([[0, 0]])]},
    }
    for message, settings in refused.items():
        with pytest.raises(ValueError, match=message):
            cls(**{"params": [tensor([0])], **settings})
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group({"params": [tensor([0])], **settings})
    assert len(optimizer.param_groups) == 1


def test_shared_state_wins_over_a_later_option_of_its_name():
    @rule
    def Counting(p, g, narrow_vectors: Shared):  # noqa: N802
        narrow_vectors += 1
        p -= narrow_vectors * g

    param = torch.zeros(1)
    param.grad = torch.ones(1)
    first, second = Counting([param]), Counting([param])
    first.step()
    first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    assert param.item() == -6
