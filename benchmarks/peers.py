"""The optimizers that each rule is timed beside, and the settings that they share."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from io import StringIO
from types import ModuleType
from typing import Any

import torch

Step = Callable[[], object]

# Settings under which a rule does its usual work. A peer gets those that it has an argument for.
SETTINGS: dict[str, dict[str, Any]] = {
    "Lars": {"momentum": 0.9},
    "Scion": {"momentum": 0.1},
    **{name: {"momentum": 0.9} for name in ("SGD", "SGDP", "SGDW")},
    "SGDScheduleFree": {"lr": 1e-3},
    "Adafactor": {"eps": (2**-23, 1e-3)},  # float32's default floor, which the check against float64 must share
}


@dataclass(frozen=True)
class Peer:
    path: str  # module:class
    arguments: dict[str, Any] = field(default_factory=dict)
    group: dict[str, Any] = field(default_factory=dict)
    compiles: bool = False  # whether it runs under torch.compile, its own or ours

    @property
    def name(self) -> str:
        module = self.path.partition(":")[0]
        modes = [key for key, value in self.arguments.items() if value is True]
        return " ".join([module, *modes, *["compiled"] * self.compiles])

    def make(self, rule: str, params: list[torch.nn.Parameter]) -> Step:
        """Raises ImportError if the package is not installed."""
        module, _, name = self.path.partition(":")
        optimizer_class = getattr(importlib.import_module(module), name)
        accepted = inspect.signature(optimizer_class).parameters
        settings = {key: value for key, value in SETTINGS.get(rule, {}).items() if key in accepted}
        with redirect_stdout(StringIO()):
            optimizer = optimizer_class([{"params": params, **self.group}], **settings | self.arguments)
        if hasattr(optimizer, "train"):
            optimizer.train()
        step: Step = optimizer.step
        if "loss" in inspect.signature(step).parameters:
            step = partial(step, loss=torch.ones((), device=params[0].device))
        return torch.compile(step) if self.compiles and module != "heavyball" else step


def import_alone(module: str) -> ModuleType:
    """One module of a package, without the package's `__init__` and what that imports."""
    package = module.partition(".")[0]
    if package not in sys.modules and (spec := importlib.util.find_spec(package)):
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(module)


def _torch(name: str, *modes: str) -> list[Peer]:
    return [Peer(f"torch.optim:{name}", {mode: True} if mode else {}) for mode in (*modes, "foreach", "")]


def _optimi(name: str) -> Peer:
    return Peer(f"optimi:{name}", {"lr": 1e-3, "kahan_sum": False})


def _kozistr(name: str, **arguments: Any) -> Peer:
    return Peer(f"pytorch_optimizer:{name}", arguments)


def _kozistr_muon(name: str) -> list[Peer]:
    """Its `foreach` takes matrices of one shape together, which is not always the faster way."""
    return [Peer(f"pytorch_optimizer:{name}", {"foreach": each}, {"use_muon": True}) for each in (True, False)]


def _deepspeed(**arguments: Any) -> Peer:
    """What ZeRO-Offload steps with. It needs the `deepspeed` extra, and compiles itself with g++ and ninja."""
    return Peer("deepspeed.ops.adam:DeepSpeedCPUAdam", arguments)


def _compiled(path: str, **arguments: Any) -> Peer:
    return Peer(path, arguments, compiles=True)


_LAMB = [_kozistr("Lamb"), _compiled("pytorch_optimizer:Lamb")]

PEERS: dict[str, list[Peer]] = {
    "AdamW": [
        *_torch("AdamW", "fused"),
        _optimi("AdamW"),
        _deepspeed(weight_decay=0.01),
        _compiled("torch.optim:AdamW"),
        _compiled("heavyball:AdamW"),
    ],
    "Lion": [Peer("lion_pytorch:Lion"), _optimi("Lion"), _kozistr("Lion"), _compiled("lion_pytorch:Lion")],
    "RAdam": [*_torch("RAdam"), _optimi("RAdam"), _kozistr("RAdam"), _compiled("torch.optim:RAdam")],
    "Lamb": _LAMB,
    "RaLars": _LAMB,  # no package has it, and LAMB does less
    "Lars": [_kozistr("LARS"), _compiled("pytorch_optimizer:LARS")],
    "SGD": [*_torch("SGD", "fused"), _compiled("torch.optim:SGD")],
    "Adam": [*_torch("Adam", "fused"), _deepspeed(adamw_mode=False)],
    "Adagrad": _torch("Adagrad", "fused"),
    **{name: _torch(name) for name in ("NAdam", "Adamax", "Adadelta", "RMSprop", "Rprop", "ASGD", "Adafactor")},
    **{name: [Peer("torch.optim:Muon"), *_kozistr_muon("Muon")] for name in ("Muon", "GramMuon")},
    **{name: _kozistr_muon(name) for name in ("NorMuon", "AdaMuon")},
    "Dion2": [Peer("dion:Dion2")],
    "Scion": [_kozistr("SCION", constraint=True)],
    "AdamMini": _torch("AdamW", "fused"),  # which it replaces; the authors' class needs the parameters' names
    "AdaBelief": [Peer("adabelief_pytorch:AdaBelief"), _kozistr("AdaBelief")],
    "Adan": [_optimi("Adan"), _kozistr("Adan")],
    "AdamP": [Peer("adamp:AdamP")],
    "ADOPT": [Peer("adopt:ADOPT"), _kozistr("ADOPT")],
    "StableAdamW": [_optimi("StableAdamW"), _kozistr("StableAdamW", kahan_sum=False)],
    "StableSPAM": [Peer("stablespam:StableSPAM"), _kozistr("StableSPAM"), _kozistr("StableSPAM", foreach=True)],
    "AdamAtan2": [Peer("adam_atan2_pytorch:AdamAtan2")],
    "CautiousAdamW": _torch("AdamW"),  # which does less; timm has the rule, but needs torchvision
    "CautiousLion": [_kozistr("Lion", cautious=True)],
    "CAME": [Peer("came_pytorch:CAME", {"lr": 2e-4})],
    "SophiaG": [Peer("sophia_opt:SophiaG")],
    "TAdam": [_kozistr("AdaBelief")],  # no package has it, and AdaBelief does less
    **{name: [_kozistr(name)] for name in ("AdEMAMix", "LaProp", "MARS", "NovoGrad")},
    **{name: [Peer(f"schedulefree:{name}")] for name in ("AdamWScheduleFree", "SGDScheduleFree")},
    "RAdamScheduleFree": [Peer("schedulefree:RAdamScheduleFree")],
    "Prodigy": [Peer("prodigyopt:Prodigy")],
    "ProdigyPlusScheduleFree": [Peer("prodigyplus:ProdigyPlusScheduleFree")],
    "MomoAdam": [Peer("momo:MomoAdam")],
    "DAdaptAdam": [Peer("dadaptation:DAdaptAdam"), _kozistr("DAdaptAdam")],
    "GrokAdamW": [Peer("grokadamw:GrokAdamW")],
    "SGDP": [Peer("adamp:SGDP", {"lr": 1e-3})],
    **{name: [_kozistr(name)] for name in ("MADGRAD", "SGDW", "Yogi")},
}
