"""Drives our classes with the inputs and error cases of PyTorch's own optimizer tests.

Importing them changes torch's global flags, so test_torchs_cases.py runs this file in a process of its own.
"""

import copy
import re
import sys

import torch
from torch.testing._internal import common_optimizers as common

from optdsl import optim

INFOS = {info.name: info for info in common.optim_db}
# docs/porting.md lists these.
ACCEPTED_ON_PURPOSE = (
    "lr as a Tensor is not supported",
    "as a Tensor is not supported for",
    "betas must be either both",
)
# torch's words, and what ours say in their place.
OUR_WORDS = {
    "duplicate parameters": "listed twice",
    "Tensor lr must be 1-element": "lr must be a number",
    "Invalid beta parameter": r"betas=\(1.0, 0.0\)",
    "Invalid weight_decay": "weight_decay=-1",
    "Invalid momentum": "momentum=-0.5",
}


def start(dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in [(10, 5), (10,), ()]]


def train(optimizer, schedulers=()):
    weight, bias, scale = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        loss = (scale * (weight.sum(1) + bias).tanh() - 0.5).abs().square().mean()
        loss.backward()
        return loss

    for _ in range(12):
        loss = optimizer.step(closure).item()
        for scheduler in schedulers:
            scheduler.step(*[loss] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
    return [weight, bias, scale]


def compare(info, kwargs, dtype, backend, schedule=()):
    # On the CPU torch has no capturable step, and its fused and foreach ones refuse some of these inputs.
    plain = {key: value for key, value in kwargs.items() if key not in ("capturable", "fused", "foreach")}
    theirs = info.optim_cls(start(dtype), **copy.deepcopy(plain))
    ours = getattr(optim, info.name)(start(dtype), backend=backend, **copy.deepcopy(kwargs))
    expected, found = (train(each, [make(each) for make in schedule]) for each in (theirs, ours))
    # torch works out the bias correction of tensor hyperparameters in float32.
    has_tensors = any(torch.is_tensor(value) for value in torch.utils._pytree.tree_leaves(kwargs))
    close = {"rtol": 0, "atol": 1e-6 if has_tensors else 1e-10, "msg": lambda text: f"{info.name}({kwargs}): {text}"}
    torch.testing.assert_close(found, expected, **close)
    for param, twin in zip(found, expected, strict=True):
        for key in theirs.state[twin].keys() - {"step"}:
            torch.testing.assert_close(ours.state[param][key], theirs.state[twin][key], **close)
    assert ours.backends_used == {backend}


def check_inputs(info):
    inputs = common._get_optim_inputs_including_global_cliquey_kwargs("cpu", None, info, skip=("differentiable",))
    inputs += [each for each in info.optim_inputs_func("cuda") if each.kwargs.get("capturable")]
    for each in inputs:
        compare(info, each.kwargs, torch.float64, "c")
    for each in info.optim_inputs_func("cpu"):
        compare(info, each.kwargs, torch.float64, "eager")
        compare(info, each.kwargs, torch.complex128, "c")
    for schedule in info.scheduler_inputs:
        compare(info, {"lr": 0.01}, torch.float64, "c", schedule)
    return len(inputs)


def check_errors(info):
    cases = info.optim_error_inputs_func("cpu", torch.float32)
    for case in cases:
        given = case.optimizer_error_input
        assert case.error_on is common.OptimizerErrorEnum.CONSTRUCTION_ERROR
        is_accepted = any(words in case.error_regex for words in ACCEPTED_ON_PURPOSE)
        pattern = next((ours for words, ours in OUR_WORDS.items() if words in case.error_regex), case.error_regex)
        expected = ValueError if case.error_type is UserWarning else case.error_type
        try:
            getattr(optim, info.name)(start(torch.float64) if given.params is None else given.params, **given.kwargs)
        except expected as error:
            assert not is_accepted and re.search(pattern, str(error)), f"{given.desc}: {error}"
        else:
            assert is_accepted, f"{given.desc}: it was accepted"
    return len(cases)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, check_inputs(INFOS[name]), check_errors(INFOS[name]))
