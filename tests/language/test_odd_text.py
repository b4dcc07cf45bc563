"""However a spec was saved, and whatever its names and docstrings hold, it builds to clean code that runs."""

import importlib.util
import inspect
import subprocess
import sys

import pytest
import torch

from tests.properties.random_rules import HELPERS, random_rule
from tests.support.spec_text import IMPORTS, build, stepped, write

HAS_INTERPRETER = importlib.util.find_spec("triton") and not torch.cuda.is_available()
BACKENDS = ["eager", "c", *["triton"] * bool(HAS_INTERPRETER)]

PLAIN = f'''{IMPORTS}
@rule
def R(p, g, m, *, lr=0.5):
    """One line.

    And another.
    """
    m = ema(m, g, 0.5)
    if lr > 0:
        p -= lr * m
'''
SAVED = {
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "bom": PLAIN.encode("utf-8-sig"),
    "tabs": PLAIN.replace("    ", "\t").encode(),
    "form feed": PLAIN.replace("@rule", "\f\n@rule").encode(),
    "coding line": f"# coding: latin-1\n# é\n{PLAIN}".encode("latin-1"),
}

DOCSTRING = '*/ """ \'\'\' {{ 1 / 0 }} {% raw %} {0} \\ \\N ??/ #include <x> \x00 \x1b[2J \u2028 \u202e \u03b1 "'
ODD = f"""
@rule
def R(float, tl, i, n, state, int: Scalar, M, m, *, self=1.0, β1=2.0, ε=3.0, \u03c3=4.0, torch=5.0,
      runtime=6.0, l=7.0, mode={DOCSTRING!r}, bool=False, NAN=inf,
      a_name_that_goes_on_and_on_for_longer_than_any_line_that_holds_it_twice=0):
    {DOCSTRING!r}
    assert self > 0, {DOCSTRING!r}
    ops = frame = tl * self  # */ a comment that ends in a backslash \\
    i = real = ops + β1  # ??/
    n = double = frame * ε + real  # noqa: E999  # type: int
    state = od_member = double - \u03c3
    int = block = sum(od_member) + torch
    M = sqrtf = block * runtime + a_name_that_goes_on_and_on_for_longer_than_any_line_that_holds_it_twice
    m = size_t = sqrtf + l
    float = size_t if mode == {DOCSTRING!r} and not bool and NAN > 0 else 0

@R.method
def quoted(float):
    type: Tensor = float + 1
    noqa = IF_MORE = FORMAT_99 = type * \\
        2
    fmt: Tensor = (noqa  #\fnoqa  # type: ignore
        + IF_MORE  # */ \u2028 \x85 \u03b1 \\
        + FORMAT_99  # ??/
        + 1)
    float = fmt

@R.method
def double(float):
    {DOCSTRING + " and more" * 20!r}
    float *= 2
"""
ODD_CLASSES = """
@rule
def sgd_plain(p, g):
    pass

@rule
def NoOperations(p, g):
    ops = g
    p = p - g * ops.ndim

@rule
def Σ(p, g, *, lr):
    "Two spaces at the end  "
    p -= lr * g

@rule
def runtime(p, g, *, lr=(1, "it's", 'a "b"', None, -inf), maximize=1):
    p -= lr[0] * g
"""


@pytest.mark.parametrize("form", SAVED)
def test_a_spec_means_the_same_however_it_was_saved(route, tmp_path, form):
    (tmp_path / "spec.py").write_bytes(SAVED[form])
    cls = route(tmp_path / "spec.py").R
    assert inspect.getdoc(cls) == "One line.\n\nAnd another."
    assert stepped(cls, [1], [8])[0].item() == -1


@pytest.mark.parametrize("backend", BACKENDS)
def test_names_and_text_never_become_code(define, backend):
    cls = define(ODD)
    assert inspect.getdoc(cls) == inspect.signature(cls).parameters["mode"].default == DOCSTRING
    p, optimizer = stepped(cls, [0], [2], backend=backend, β1=3)
    optimizer.double()
    state = {name: value.item() for name, value in optimizer.state[p].items()}
    assert (p.item(), state) == (158, {"step": 1, "i": 5, "n": 11, "state": 7, "int": 12, "M": 72, "m": 79})
    optimizer.quoted()
    assert p.item() == 955
    with pytest.raises(ValueError) as refusal:
        cls([p], **{"self": -1})
    assert DOCSTRING in str(refusal.value)


def test_a_lone_surrogate_in_a_docstring_is_spelled_out(define):
    assert define('@rule\ndef R(p, g):\n    "a \\ud800"').__doc__ == "a \\ud800"


@pytest.fixture(scope="module")
def odd_package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    rules = "".join(random_rule(seed, exact=False, name=f"Random{seed}") for seed in range(8))
    return build([write(folder, ODD + ODD_CLASSES + HELPERS + rules)], folder / "odd_rules")


@pytest.mark.parametrize("command", ["ruff check --no-cache", "ruff format --diff --no-cache", "mypy"])
def test_the_code_of_odd_rules_passes_the_projects_checks(odd_package, pytestconfig, command):
    pytest.importorskip(command.split()[0])
    settings = ["--config-file" if command == "mypy" else "--config", "pyproject.toml"]
    if command == "mypy":
        settings.append("--follow-imports=silent")
    arguments = [sys.executable, "-m", *command.split(), *settings, str(odd_package)]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=pytestconfig.rootpath, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
