"""Freezes pickles of live objects. Unlike a state dict, a pickle names modules, classes and private attributes."""

import copy
import pickle

import torch

from optdsl import optim
from optdsl.testing import check_optimizer
from tests.compatibility import problem
from tests.compatibility.problem import CODED, SMALL, after, before, train, weights
from tests.compatibility.wrappers import PERIOD


def _adamw(params, **options):
    return optim.AdamW(params, **{"lr": 0.01, "backend": "c"} | options)


def _combined(params):
    first = optim.Scout(optim.Lamb(params[:2], lr=0.01, backend="c"), 0.1, PERIOD)
    return optim.Combined(first, optim.SGD(params[2:], 0.1, momentum=0.9, backend="c"), max_grad_norm=1.0)


def _modified(params):
    """A pickle names each modifier's module, so this has one from each."""
    cls = optim.Monitored(optim.ScheduleFree(optim.Centralized(optim.CautiousDecay(optim.SGD))))
    return cls(params, lr=0.01, weight_decay=0.1, backend="c")


def _kahan(wrapper):
    return SMALL, torch.bfloat16, lambda params: wrapper(_adamw(params, rounding="kahan"), 0.5, PERIOD)


_OPTIMIZERS = {
    "8 bits and kahan": (CODED, torch.bfloat16, lambda p: _adamw(p, state_dtype=torch.int8, rounding="kahan")),
    "stochastic": (SMALL, torch.bfloat16, lambda p: _adamw(p, rounding="stochastic")),
    "options": (SMALL, torch.float32, lambda p: optim.SGD(p, 0.1, backend="eager", max_grad_norm=1.0, maximize=True)),
    "Shared state": (SMALL, torch.float64, lambda p: optim.Prodigy(p, d0=1e-3, backend="c")),
    "train mode": (SMALL, torch.float32, lambda p: optim.AdamWScheduleFree(p, lr=0.01, backend="c")),
    "eval mode": (SMALL, torch.float32, lambda p: optim.AdamWScheduleFree(p, lr=0.01, backend="c")),
    "Lookahead": (SMALL, torch.float32, lambda p: optim.Lookahead(_adamw(p), 0.25, PERIOD)),
    "Scout": (SMALL, torch.float32, lambda p: optim.Scout(_adamw(p), 0.1, PERIOD)),
    "Lookahead kahan": _kahan(optim.Lookahead),
    "Scout kahan": _kahan(optim.Scout),
    "Combined": (SMALL, torch.float32, _combined),
    "OneCycleScheduler": (SMALL, torch.float32, _adamw),
    "4 bits and kahan8": (CODED, torch.bfloat16, lambda p: _adamw(p, state_dtype="int4", rounding="kahan8")),
    "SAM": (SMALL, torch.float32, lambda p: optim.SAM(_adamw(p), 0.1, adaptive=True)),
    "modifiers": (SMALL, torch.float32, _modified),
}


def go_on(optimizer, params, scheduler):
    """Files of earlier releases depend on these steps: change nothing."""
    if not hasattr(optimizer, "eval"):
        return train(optimizer, params, after(), scheduler)
    optimizer.train()
    reached = train(optimizer, params, after(), scheduler)
    optimizer.eval()
    return reached + train(optimizer, params, [])


def backends_used(optimizer):
    return sorted(set().union(*(member.backends_used for member in getattr(optimizer, "optimizers", [optimizer]))))


def contents(report):
    results = [(result.name, result.claim, result.status, result.reason) for result in report.results]
    return {"optimizer": report.optimizer, "ok": report.ok, "on": sorted(report.backends_used), "results": results}


def _dumps(*objects):
    return pickle.dumps(objects, protocol=4)


def _record_optimizer(name, shapes, dtype, make):
    params = weights(shapes, dtype)
    optimizer = make(params)
    scheduler = optim.OneCycleScheduler(optimizer, 12, 0.02, 0.4) if name == "OneCycleScheduler" else None
    train(optimizer, params, before(), scheduler)
    if name == "eval mode":
        optimizer.eval()
    optimizer.zero_grad()
    run = {"pickle": _dumps(optimizer, params, scheduler)}
    run |= copy.deepcopy({"optimizer": optimizer.state_dict(), "scheduler": scheduler and scheduler.state_dict()})
    return run | {"later": go_on(optimizer, params, scheduler), "backends": backends_used(optimizer)}


def _record_functional(form):
    tensors = [weight.detach() for weight in weights(SMALL, torch.float64)]
    tensors, state = problem.functional_steps(form, tensors, None, before())
    later, _ = problem.functional_steps(form, tensors, state, after())
    return {"pickle": _dumps(form, tensors, state), "later": later}


def _record_report(cls, **arguments):
    report = check_optimizer(cls, checks=["closure", "loading"], dtypes=[torch.float32], **arguments)
    return {"pickle": _dumps(report), "contents": contents(report)}


def write(release):
    runs = {
        "optimizers": {name: _record_optimizer(name, *case) for name, case in _OPTIMIZERS.items()},
        "functional": {
            "AdamW": _record_functional(optim.AdamW.functional(betas=(0.8, 0.9), weight_decay=0.3, maximize=True)),
            "Prodigy": _record_functional(optim.Prodigy.functional(d0=1e-3)),
        },
        "reports": {"passed": _record_report(optim.AdamW, backend="c"), "failed": _record_report(torch.optim.AdamW)},
    }
    torch.save(runs, release / "pickles.pt")
