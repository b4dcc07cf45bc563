"""Rules against the results of timm and Holocron that `record.py` saved."""

import json

import pytest
import torch

from optdsl import optim
from tests.catalogue.problem import assert_same_path, case_id, start, train
from tests.catalogue.record import RECORDED, RECORDED_SHAPES

CASES = json.loads(RECORDED.read_text())


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("eager", torch.float64, 1e-9), ("c", torch.float64, 1e-9), ("c", torch.float32, 1e-3)],
    ids=["eager", "c", "c-float32"],
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['rule']}-{case_id(case['kwargs'])}")
def test_results_and_state_keys(case, backend, dtype, tolerance):
    optimizer = getattr(optim, case["rule"])(start(RECORDED_SHAPES, dtype), backend=backend, **case["kwargs"])
    params = train(optimizer, gaps=True)
    assert_same_path(params, [torch.tensor(p, dtype=torch.float64) for p in case["params"]], tolerance)
    assert optimizer.backends_used == {backend}
    assert sorted(optimizer.state_dict()["state"][0]) == case["state_keys"]
