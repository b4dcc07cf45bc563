"""Exact comparison of nested checkpoints."""

from collections.abc import Mapping

import torch


def assert_same_bits(actual, expected, path=""):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected), f"{path} differs"
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys(), path
        for key, value in expected.items():
            assert_same_bits(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{path}/{index}")
    else:
        assert actual == expected, path
