"""Records where timm's and Holocron's optimizers end on the test problem, and their arguments and checkpoints.

Both packages depend on torchvision, so the tests read their results from files. To write them again:

    pip install --no-deps timm pylocron
    python -m tests.catalogue.record
"""

import copy
import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import sys
from pathlib import Path

import torch

from tests.catalogue.problem import SHAPES, STEPS, float64_scalars, start, train

RECORDED = Path(__file__).with_name("recorded.json")
RECORDED_SHAPES = SHAPES[:-1]  # Holocron fails on a parameter with no axes.
ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
LION = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.1}
# Our name: the distribution, its class, the arguments that select the rule there, and other hyperparameters.
SOURCES = {
    "TAdam": ("pylocron", "holocron.optim.tadam:TAdam", {}, {**ADAM, "amsgrad": True, "dof": 5.0}),
    "LaProp": ("timm", "timm.optim.laprop:LaProp", {}, ADAM),
    "CautiousAdamW": ("timm", "timm.optim.adamw:AdamWLegacy", {"caution": True}, ADAM),
    "CautiousLion": ("timm", "timm.optim.lion:Lion", {"caution": True}, LION),
}


def load(path):
    """Import one optimizer without running the `__init__` of the packages above it, which need torchvision."""
    module, name = path.split(":")
    root = module.partition(".")[0]
    for package in (root, f"{root}.optim"):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return getattr(importlib.import_module(module), name)


def record():
    for name, (distribution, path, selection, others) in SOURCES.items():
        for kwargs in ({}, others):
            optimizer = load(path)(start(RECORDED_SHAPES), **selection, **kwargs)
            params = train(optimizer, gaps=True)
            yield {
                "rule": name,
                "source": f"{distribution} {importlib.metadata.version(distribution)}",
                "kwargs": kwargs,
                "state_keys": sorted({"step", *optimizer.state[params[0]]}),
                "params": [p.tolist() for p in params],
            }


def record_checkpoints():
    for name, (_, path, selection, others) in SOURCES.items():
        optimizer = load(path)(start(RECORDED_SHAPES), **selection, **others)
        arguments = inspect.signature(type(optimizer)).parameters.values()
        yield {
            "rule": name,
            "arguments": {each.name: each.default for each in arguments if each.default is not each.empty},
            "weights": [p.detach().clone() for p in train(optimizer, range(15))],
            "optimizer": copy.deepcopy(optimizer.state_dict()),
            "later": [p.detach() for p in train(optimizer, range(15, STEPS))],
        }


if __name__ == "__main__":
    with float64_scalars():
        RECORDED.write_text("[\n" + ",\n".join(json.dumps(case) for case in record()) + "\n]\n")
        torch.save(list(record_checkpoints()), RECORDED.with_suffix(".pt"))
