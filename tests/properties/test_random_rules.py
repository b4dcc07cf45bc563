"""Random rules mean the same to Python, to a NumPy evaluation of their Rule and to every back end."""

import ast
import importlib.util
import random

import numpy as np
import pytest
import torch

from optdsl.compiler.frontend.file_scope import Files
from optdsl.compiler.frontend.parse import parse_file
from tests.properties.evaluator import ELEMENTWISE, Inputs, evaluate
from tests.properties.random_rules import HELPERS, random_rule, random_settings
from tests.support.spec_text import built, write

SHAPES = [(3, 37), (2, 4, 3)]
NEEDS_TRITON = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def cases(backend, count, *marks):
    return [pytest.param(backend, seed, marks=marks) for seed in range(count)]


def state_of(rule, optimizer, p):
    held = {name: value.cpu().numpy().copy() for name, value in optimizer.state.get(p, {}).items() if name != "step"}
    group = optimizer.param_groups[0]
    shared = [state.name for state in rule.states if state.kind == "shared" and group["shared_started"]]
    return held | {name: float(group[name]) for name in shared}


def steps(folder, seed, backend, dtype, *, exact):
    """Yields a name, what the back end stored under it and what NumPy gives from the same inputs."""
    path = write(folder, HELPERS + random_rule(seed, exact=exact))
    (rule,) = parse_file(path, Files())
    generator, settings = torch.Generator().manual_seed(seed), random_settings(random.Random(seed))
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    params = [torch.randn(shape, generator=generator, dtype=dtype).to(device) for shape in SHAPES]
    optimizer = built(path).Random(params, backend=backend, chunks=1, **settings)
    for step in (1, 2):
        for p in params:
            p.grad = torch.randn(p.shape, generator=generator, dtype=dtype).to(device)
        inputs = [
            Inputs(p.cpu().numpy().copy(), p.grad.cpu().numpy(), step, state_of(rule, optimizer, p)) for p in params
        ]
        optimizer.step()
        assert optimizer.backends_used == {backend}
        for p, results in zip(params, evaluate(rule, settings, inputs), strict=True):
            found = state_of(rule, optimizer, p) | {"p": p.cpu().numpy()}
            for name, expected in results.items():
                stored = found.get(name, np.zeros_like(expected))
                yield f"{name} after step {step}", np.reshape(stored, expected.shape), expected


def assert_equal_to_rounding(found, expected, name):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11 * (1 + np.abs(expected).max()), err_msg=name)


@pytest.mark.parametrize(("backend", "seed"), [*cases("c", 10), *cases("triton", 4, NEEDS_TRITON)])
def test_kernels_give_numpys_bits(tmp_path, backend, seed):
    dtype = torch.float64 if seed % 4 == 3 else torch.float32
    for name, found, expected in steps(tmp_path, seed, backend, dtype, exact=True):
        np.testing.assert_array_equal(found, expected, err_msg=name, strict=True)


@pytest.mark.parametrize(("backend", "seed"), [*cases("eager", 30), *cases("c", 6), *cases("triton", 2, NEEDS_TRITON)])
def test_rules_of_every_shape_agree_with_numpy_to_rounding(tmp_path, backend, seed):
    for name, found, expected in steps(tmp_path, seed, backend, torch.float64, exact=False):
        assert_equal_to_rounding(found, expected, name)


def as_python_function(text):
    """The rule as Python itself runs it, on the numbers of one element. It returns its variables."""

    class Element(np.float64):
        ndim = 2

        def numel(self):
            return 12

    names = {name: lambda *xs, f=f: f(*map(np.asarray, xs))[()] for name, f in ELEMENTWISE.items()}
    names |= {
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "clamp": np.clip,
        "ema": lambda average, value, beta: beta * average + (1 - beta) * value,
        "is_new": lambda state: False,
        "whole": Element(),
    }
    tree = ast.parse(text.replace("whole = p", "pass") + "    return locals()\n")
    function = tree.body[-1]
    function.decorator_list = []
    for argument in function.args.args:
        argument.annotation = None
    exec(compile(tree, "random rule", "exec"), names)
    return names["Random"]


@pytest.mark.parametrize("seed", range(40))
def test_the_rule_means_what_python_makes_of_its_text(tmp_path, seed):
    text = HELPERS + random_rule(seed, exact=True)
    (rule,) = parse_file(write(tmp_path, text), Files())
    function, rng = as_python_function(text), np.random.default_rng(seed)
    for trial in range(4):
        settings = random_settings(random.Random(4 * seed + trial))
        p, g = rng.normal(size=(2, 3, 4))
        state = {s.name: rng.normal(size=() if s.kind == "scalar" else p.shape) for s in rule.states}
        (results,) = evaluate(rule, settings, [Inputs(p, g, 1 + trial, state)])
        for at in np.ndindex(p.shape):
            own = [np.broadcast_to(value, p.shape)[at] for value in state.values()]
            variables = function(p[at], g[at], *own, 1 + trial, **settings)
            for name, value in results.items():
                assert np.broadcast_to(value, (1, 3, 4))[0][at] == pytest.approx(variables[name], rel=1e-12), name
