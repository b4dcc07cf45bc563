"""Every built rule against the whole contract. A new spec is here as soon as it is built."""

import pytest
import torch

from optdsl import optim
from tests.contract.suite import IS_EXHAUSTIVE, RULES, assert_passes

# The other checks are of code that all back ends share.
OF_A_BACK_END = ["missing_gradients", "closure", "layouts", "dtypes", "version_counter", "non_finite", "resume"]


@pytest.mark.sampled
@pytest.mark.parametrize("name", RULES)
def test_in_c(name):
    # Each dtype is another kernel. The 16-bit ones are among the storage formats.
    assert_passes(getattr(optim, name), "c", **({} if IS_EXHAUSTIVE else {"dtypes": [torch.float32]}))


@pytest.mark.parametrize("name", RULES)
def test_eager_in_every_dtype(name):
    assert_passes(getattr(optim, name), "eager", checks=None if IS_EXHAUSTIVE else OF_A_BACK_END)


def test_soap_with_factors_of_full_rank_has_its_largest_matrix_compared():
    report = assert_passes(optim.SOAP, "c", dtypes=[torch.float32], max_precond_dim=17)
    assert "weights of shape (17, 259)" not in "".join(result.reason for result in report.results)
