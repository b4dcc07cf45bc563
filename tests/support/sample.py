"""The rules that the costliest suites take: a fixed sample, or all of them with OPTDSL_TEST_ALL=1."""

import os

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
LEFT_OUT = frozenset(optdsl_generated.__all__) - set(SAMPLED_RULES)  # of the tests that are marked `sampled`
