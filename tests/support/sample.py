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
    """The cases that the marks `sampled` and `covering` drop. None of them is for a GPU."""
    left_out, grids = set(), defaultdict(dict)
    for item in items:
        if IS_EXHAUSTIVE or item.get_closest_marker("gpu") or not hasattr(item, "callspec"):
            continue
        arguments = item.callspec.params
        names = {value for value in arguments.values() if isinstance(value, str)}
        if item.get_closest_marker("sampled") and names & LEFT_OUT:
            left_out.add(item)
        elif item.get_closest_marker("covering") and "eager" not in names:  # eager compiles nothing
            grids[item.function, arguments.get("backend")][item] = {(k, repr(v)) for k, v in arguments.items()}
    return left_out.union(*(cases.keys() - covering(cases) for cases in grids.values()))


def covering(cases):
    """Few of the keys of `cases`, whose sets of (argument, value) still have all that any case has."""
    chosen, missing = [], set().union(*cases.values())
    while missing:
        chosen.append(max(cases, key=lambda case: len(cases[case] & missing)))
        missing -= cases[chosen[-1]]
    return chosen
