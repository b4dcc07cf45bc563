"""Imports `timm.optim` alone. The rest of timm needs torchvision, so the package is installed without dependencies."""

import functools
import importlib
import importlib.util
import sys
from types import SimpleNamespace

import pytest


@functools.cache
def timm_optim():
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs timm")
    sys.modules["timm"] = importlib.util.module_from_spec(spec)
    sys.modules["timm.models"] = SimpleNamespace(group_parameters=None)
    # Importing the real one changes torch.compile's and einsum's settings for the whole process.
    sys.modules["timm.optim.kron"] = SimpleNamespace(Kron=None)
    try:
        return importlib.import_module("timm.optim")
    finally:  # transformers must not take the stand-ins for the package
        for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
            del sys.modules[name]
