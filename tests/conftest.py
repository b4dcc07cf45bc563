"""Settings for the whole suite: a kernel cache of its own, and Triton's interpreter where there is no GPU."""

import os
from pathlib import Path

import pytest
import torch

os.environ.setdefault("OPTDSL_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "optdsl"))
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def _is_left_out(item):
    from tests.support.sample import LEFT_OUT  # after the settings above

    values = getattr(item, "callspec", None) and item.callspec.params.values()
    is_sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("gpu")
    return bool(is_sampled and any(isinstance(value, str) and value in LEFT_OUT for value in values))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=list(filter(_is_left_out, items)))
    items[:] = [item for item in items if not _is_left_out(item)]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
