"""Accelerate keeps its settings for the whole process, and each test starts without the last one's."""

import sys

import pytest


@pytest.fixture(autouse=True)
def _no_accelerator_left_over():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
