"""Writes others.pt: checkpoints that Holocron's and OLM's own classes saved, and the weights that they went on to.

pip install --no-deps --target new pylocron==0.3.0 openlanguagemodel==2.2.1
pip install --no-deps --target old pylocron==0.1.3
python -m tests.compatibility.record_others new old
"""

import importlib
import sys
import types
from pathlib import Path

import torch

from tests.compatibility.freeze import record
from tests.compatibility.problem import SMALL, weights

ADAM = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
SGD = {"lr": 0.01, "weight_decay": 0.1}


def optim_folder(name, folder):
    """The folder as a package of its own, without what the rest of its library needs."""
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(folder)]
    return lambda cls: getattr(importlib.import_module(f"{name}.{cls.lower()}"), cls)


def main(new, old):
    holocron = optim_folder("holocron", Path(new, "holocron", "optim"))
    old_holocron = optim_folder("old_holocron", Path(old, "holocron", "optim"))
    olm = optim_folder("olm", Path(new, "olm", "train", "optim"))
    cases = {
        "Holocron 0.3.0 LAMB": ("Lamb", holocron("LAMB"), ADAM),
        "Holocron 0.3.0 LARS": ("Lars", holocron("LARS"), SGD),
        "Holocron 0.3.0 LARS with momentum": ("Lars", holocron("LARS"), SGD | {"momentum": 0.9, "dampening": 0.2}),
        "Holocron 0.3.0 RaLars": ("RaLars", holocron("RaLars"), ADAM),
        "Holocron 0.1.3 RAdam": ("RAdam", old_holocron("RAdam"), ADAM),
        "OLM 2.2.1 Lion": ("Lion", olm("Lion"), ADAM),
        "OLM 2.2.1 AdamW": ("AdamW", olm("AdamW"), ADAM),
    }
    runs = {}
    for label, (rule, cls, arguments) in cases.items():
        params = weights(SMALL, torch.float64)
        runs[label] = {"rule": rule} | record(cls(params, **arguments), params)
    torch.save(runs, Path(__file__).with_name("others.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
