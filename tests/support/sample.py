"""The rules and cases that the costliest suites take: a fixed sample, or all of them with OPTDSL_TEST_ALL=1."""

import os
from collections import defaultdict

import optdsl_generated

IS_EXHAUSTIVE = bool(os.environ.get("OPTDSL_TEST_ALL"))
# Storage and checkpoints treat a rule by the kinds of its state and stages, so one of each kind stands for the rest.
_ONE_OF_EACH_KIND = [
    "AdamW",  # elementwise
    "SGD",  # no state
    "Rprop",  # state that does not start at zero
    "NAdam",  # a scalar
    "Lamb",  # norms
    "Adafactor",  # rows and columns
    "AdamP",  # a matrix view
    "AdamWScheduleFree",  # a copy of the weights, and modes
    "SophiaG",  # a further method that takes a gradient
    "Prodigy",  # totals and shared state
    "Muon",  # products
    "SOAP",  # square matrix state
    "GaLore",  # oblong matrix state
    "SGLD",  # draws
]
SAMPLED_RULES = sorted(optdsl_generated.__all__ if IS_EXHAUSTIVE else _ONE_OF_EACH_KIND)
LEFT_OUT = frozenset(optdsl_generated.__all__) - set(SAMPLED_RULES)


def tests_left_out(items):
    """The cases that the marks `sampled` and `halved` drop. None of them is for a GPU."""
    left_out, halved = set(), defaultdict(list)
    for item in items:
        if IS_EXHAUSTIVE or item.get_closest_marker("gpu") or not hasattr(item, "callspec"):
            continue
        names = {value for value in item.callspec.params.values() if isinstance(value, str)}
        if item.get_closest_marker("sampled") and names & LEFT_OUT:
            left_out.add(item)
        elif item.get_closest_marker("halved") and "eager" not in names:  # eager compiles nothing
            halved[item.function, item.callspec.params.get("backend")].append(item)
    return left_out.union(*(cases[1::2] for cases in halved.values()))
