"""The optimizers that each trainer is given: one for each kind of state that a checkpoint must carry."""

import torch

from optdsl.optim import AdamW, AdamWScheduleFree, Combined, Lamb, Lookahead, Muon, Prodigy, Scout


def combined(params):
    params = list(params)
    matrices, rest = ([param for param in params if (param.ndim == 2) == wanted] for wanted in (True, False))
    return Combined(Muon(matrices, lr=0.02), Scout(AdamW(rest, lr=0.01), 0.5, 2), max_grad_norm=0.5)


STACKS = {
    "AdamW": lambda params: AdamW(params, lr=0.01),
    "int8": lambda params: AdamW(params, lr=0.01, state_dtype=torch.int8),
    "Prodigy": lambda params: Prodigy(params, d0=1e-3),
    "ScheduleFree": lambda params: AdamWScheduleFree(params, lr=0.01),
    "Lookahead": lambda params: Lookahead(Lamb(params, lr=0.01), 0.5, 4),
    "Combined": combined,
}


def backends_used(optimizer):
    if isinstance(optimizer, Combined):
        return set().union(*map(backends_used, optimizer.optimizers))
    return optimizer.backends_used
