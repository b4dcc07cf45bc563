"""Stochastic rounding, remainders and codes: every built rule in eager, and a sample of them in C.

A kernel with such formats takes seconds to compile, so an ordinary run gives each rule one format on each back end.
"""

import pytest
import torch

from optdsl import optim
from tests.contract.suite import IS_EXHAUSTIVE, RULES, assert_passes, share
from tests.support.sample import SAMPLED_RULES

STOCHASTIC = {"rounding": "stochastic", "dtypes": [torch.bfloat16]}
KAHAN = {"rounding": "kahan", "dtypes": [torch.bfloat16]}
EIGHT_BITS = {"state_dtype": torch.int8}
FORMATS = {
    "stochastic": STOCHASTIC,
    "stochastic-int8": STOCHASTIC | EIGHT_BITS,
    "kahan": KAHAN,
    "kahan-int8": KAHAN | EIGHT_BITS,
    "kahan8-int4": {"rounding": "kahan8", "state_dtype": "int4", "dtypes": [torch.bfloat16]},
    "stochastic-fp16": STOCHASTIC | {"dtypes": [torch.float16]},
    "kahan-fp16": KAHAN | {"dtypes": [torch.float16]},
}
# (in C, in eager): each pair has all three.
PAIRS = [
    ("stochastic-int8", "kahan-fp16"),
    ("kahan", "stochastic-int8"),
    ("stochastic", "kahan-int8"),
    ("kahan-int8", "stochastic-fp16"),
    ("kahan-fp16", "stochastic-int8"),
    ("stochastic-fp16", "kahan-int8"),
    ("kahan8-int4", "stochastic-int8"),
    ("stochastic-int8", "kahan8-int4"),
]
# The checks that a format bears on, divided between the two back ends.
EAGER_CHECKS = ["dtypes", "non_finite", "resume", "loading"]
C_CHECKS = ["layouts", "moved_tensors", "non_finite", "resume", "portability"]
if IS_EXHAUSTIVE:
    EAGER_CHECKS = C_CHECKS = None


@pytest.mark.parametrize(("name", "form"), [(name, form) for name in SAMPLED_RULES for form, _ in share(name, PAIRS)])
def test_in_c(name, form):
    assert_passes(getattr(optim, name), "c", checks=C_CHECKS, **FORMATS[form])


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "form"), sorted({(name, form) for name in RULES for _, form in share(name, PAIRS)}))
def test_in_eager(name, form):
    assert_passes(getattr(optim, name), "eager", checks=EAGER_CHECKS, **FORMATS[form])


def test_nan_may_show_in_4_bit_state_alone():
    """Lion's sign keeps it from the weights, and 4-bit state is all integers."""
    assert_passes(optim.Lion, "c", checks=["non_finite"], **FORMATS["kahan8-int4"])
