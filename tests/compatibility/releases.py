"""Reads what each release left in frozen/, and compares with it."""

from collections.abc import Mapping

import pytest
import torch

from tests.compatibility.problem import FROZEN

RELEASES = sorted(path.parent for path in FROZEN.glob("*/runs.pt"))


def recorded(file, kind=None):
    """A parameter set for each run that each release's `file` holds."""
    cases = []
    for release in RELEASES:
        runs = torch.load(release / file, weights_only=True)
        for name, run in (runs[kind] if kind else runs).items():
            cases.append(pytest.param(release, name, run, id=f"{release.name}-{name}"))
    assert cases
    return cases


def frozen(file, kind=None):
    return pytest.mark.parametrize(("release", "name", "run"), recorded(file, kind))


def assert_same_values(found, saved, path=""):
    """The same keys, shapes and values. A dtype may differ, as long as it holds what was saved."""
    if isinstance(saved, torch.Tensor):
        assert (found.shape, found.is_floating_point()) == (saved.shape, saved.is_floating_point()), path
        assert torch.equal(found.double(), saved.double()), f"{path} differs"
    elif isinstance(saved, Mapping):
        assert found.keys() == saved.keys(), path
        for key, value in saved.items():
            assert_same_values(found[key], value, f"{path}/{key}")
    elif isinstance(saved, list | tuple):
        for index, pair in enumerate(zip(found, saved, strict=True)):
            assert_same_values(*pair, f"{path}/{index}")
    else:
        assert found == saved, path


def assert_near(found, expected):
    """For wrappers on 16-bit weights, whose rounding is not promised.

    The bound is four units in the last place of the largest bfloat16 weights. Lost slow weights cost five times that.
    """
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-8)
