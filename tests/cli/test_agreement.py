"""`check --run` passes what is right, and fails what is numerically off or disagrees with eager."""

from pathlib import Path

import pytest
import torch

from optdsl.cli import agreement, rules, trial
from optdsl.report.specs import catalogue
from optdsl.testing import Report
from tests.cli.running import optdsl, spec, succeed


@pytest.fixture(autouse=True)
def without_the_contract(monkeypatch):
    """So that only the comparison can fail a rule."""
    monkeypatch.setattr(trial, "check_optimizer", lambda *_, **__: Report("", (), frozenset()))


def check(body, signature="p, g, *, lr=0.1"):
    Path("mine.py").write_text(spec(body, signature))
    return optdsl("check", "--backend", "eager", "mine.py")


@pytest.mark.sampled
@pytest.mark.parametrize("name", catalogue())
def test_every_rule_of_the_catalogue_passes(name):
    succeed("check", "--backend", "eager", name)


def test_only_shapes_whose_bases_rounding_picks_are_left_out():
    out = succeed("check", "--backend", "eager", "--backend", "c", "SOAP")
    assert "left out the shapes (19, 35), (35, 19), (4, 3, 3, 3):" in out
    assert "left out" not in succeed("check", "--backend", "eager", "GaLore(rank=4, update_proj_gap=3)")


def test_a_precision_may_have_signs_of_its_own(monkeypatch):
    real, calls = torch.linalg.svd, []

    def svd(x, **options):
        u, values, vh = real(x, **options)
        calls.append(x.dtype)
        return (-u, values, -vh) if x.dtype is torch.float32 and len(calls) % 3 else (u, values, vh)

    monkeypatch.setattr(torch.linalg, "svd", svd)
    succeed("check", "--backend", "eager", "GaLore(rank=4, update_proj_gap=3)")
    assert torch.float32 in calls and torch.linalg.svd is svd


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("p = p * (1 + lr) / (1 + lr)", "lost in the rounding"),
        ("p = p - 1e-12 * lr * g", "lost in the rounding"),
        ("p = p - 0 * lr * g", "no weight moves"),
        ("p = p - lr * (1e6 * g if p.ndim > 1 else (g + 1e7) - 1e7)", "for shape ("),
        ("p = p - lr * 1e160 * g", "off eager float64 by inf"),
        ("u, _, _ = svd(g)\np = p - lr * u @ u.mT @ ((g + 1e7) - 1e7)", "float32 is off"),
        ("r = sum(g, dim=-1)\n_, q = eigh(r @ r.mT)\np = p - lr * q @ sign(q.mT @ g)", "even for a square matrix"),
    ],
)
def test_a_rule_that_is_off_fails(body, words):
    outcome = check(body)
    assert outcome.status == 1 and words in outcome.out, outcome.out


@pytest.mark.parametrize(
    "body",
    [
        "p = p + lr * cos(pi * step)",
        "p = p - lr * g * (1e-9 if step <= 20 else 1)",
        "p = p - lr * g if p.ndim > 1 else p",
    ],
)
def test_a_rule_may_come_back_warm_up_or_leave_some_shapes_alone(body):
    outcome = check(body, "p, g, step, *, lr=0.1")
    assert outcome.status == 0, outcome.out


def spoil(monkeypatch, method, change):
    """Makes the C back end follow each call of `method` with `change(optimizer, parameter)`."""
    load = rules.Chosen.optimizer_class

    def optimizer_class(chosen):
        cls = load(chosen)

        def spoilt(self):
            getattr(cls, method)(self)
            for param in self.param_groups[0]["params"] if "c" in self.backends_used else ():
                with torch.no_grad():
                    change(self, param)

        return type(cls.__name__, (cls,), {method: spoilt})

    monkeypatch.setattr(rules.Chosen, "optimizer_class", optimizer_class)


@pytest.mark.parametrize(
    ("name", "method", "change", "words"),
    [
        ("SOAP", "step", lambda _, p: p.mul_(1 + 1e-8 * (p.ndim == 2)), "for shape (12, 12)"),
        ("Adam", "step", lambda _, p: p.add_(1e-11 * (p.ndim == 0)), "for shape ()"),
        ("Adam", "step", lambda _, p: p.mul_(torch.nan), "by inf"),
        ("SOAP", "step", lambda o, p: o.state[p].get("left_factor", torch.ones(1)).mul_(1 + 1e-7), "'left_factor'"),
        ("SGDScheduleFree", "eval", lambda _, p: p.mul_(1.01), "after eval()"),
        ("SophiaG", "update_hessian", lambda o, p: o.state[p]["hessian"].mul_(1.01), "float64 is off"),
    ],
)
def test_a_back_end_that_disagrees_fails(monkeypatch, name, method, change, words):
    spoil(monkeypatch, method, change)
    outcome = optdsl("check", "--backend", "eager", "--backend", "c", name)
    failures = [line for line in outcome.out.splitlines() if "FAILED" in line]
    assert outcome.status == 1 and words in failures[0] and all("c on cpu" in line for line in failures), outcome.out


def test_runs_of_a_rule_that_draws_share_a_seed():
    plain, given, without = rules.find_rules("SGLD", "SGLD(seed=7)", "SGD")
    assert [chosen.arguments() for chosen in (plain, given, without)] == [{"seed": 0}, {"seed": 7}, {}]
    run = agreement.Trial(plain, plain.optimizer_class(), [(67,)], 2).run
    assert run()[0].distances == run()[0].distances


@pytest.mark.parametrize(
    "command",
    [("compare", "--steps", "22"), ("bench", "--layers", "1", "--width", "8", "--steps", "22", "--device", "cpu")],
    ids=lambda command: command[0],
)
def test_a_method_that_takes_the_gradient_is_called_every_ten_steps(monkeypatch, command):
    counts = set()
    spoil(monkeypatch, "update_hessian", lambda o, p: counts.add(int(o.state[p].get("step", 0))))
    succeed(*command, "SophiaG(lr=0.0001)")
    assert counts | {0} == {0, 10, 20}
