"""Runs that Holocron and OLM began go on here as they did there. record_others.py writes the file."""

from pathlib import Path

import pytest
import torch

from optdsl import optim
from tests.compatibility.problem import STEPS, after, assert_same_move, train

RUNS = torch.load(Path(__file__).with_name("others.pt"), weights_only=True)


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_the_run_goes_on(run):
    params = [weight.clone().requires_grad_() for weight in run["weights"]]
    optimizer = getattr(optim, run["rule"])(params, backend="eager")  # the file brings the hyperparameters
    optimizer.load_state_dict(run["optimizer"])
    assert_same_move(train(optimizer, params, after()), run["later"], run["weights"], 1e-9)
    had_count = "step" in run["optimizer"]["state"].get(0, {})
    assert optimizer.state_dict()["state"][0]["step"] == STEPS * (1 + had_count)
