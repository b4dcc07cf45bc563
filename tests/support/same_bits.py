"""Exact comparison of nested checkpoints."""

from collections.abc import Mapping

import torch


def _same_values(actual, expected):
    """A zero has a sign, and all NaNs are alike: processors differ in the bits that they give one."""
    if not expected.is_floating_point() or type(expected) not in (torch.Tensor, torch.nn.Parameter):
        return torch.equal(actual, expected)
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    return bool((same | (actual.isnan() & expected.isnan())).all())


def assert_same_bits(actual, expected, path=""):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{path} has another type"
        assert _same_values(actual, expected), f"{path} differs"
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), path
        for key, value in expected.items():
            assert_same_bits(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{path}/{index}")
    else:
        assert actual == expected, path
