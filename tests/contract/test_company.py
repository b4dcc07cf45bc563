"""The contract on Triton, around wrappers, and with options that change a step."""

import pytest
import torch

from optdsl import optim
from optdsl.testing import check_optimizer
from tests.contract.suite import IS_EXHAUSTIVE, RULES, assert_passes


def combined(**options):
    """The first parameter goes to one member, and the others to the second."""

    def make(params, **kwargs):
        last = optim.AdamW(params, **kwargs)
        group = last.param_groups[0]
        if len(group["params"]) < 2:
            return optim.Combined(last, **options)
        first = {key: group[key] for key in group.keys() - {"params", "param_names", "optdsl"}}
        first["params"] = [group["params"].pop(0)]
        if "param_names" in group:
            first["params"] = [(group["param_names"].pop(0), *first["params"])]
        return optim.Combined(optim.AdamW([first], **kwargs), last, **options)

    return make


STACKS = {
    "Lookahead": lambda params, **kwargs: optim.Lookahead(optim.AdamW(params, fused=True, **kwargs), 0.5, 2),
    "Scout": lambda params, **kwargs: optim.Scout(optim.AdamW(params, **kwargs), 0.1, 3),
    "Lookahead around modes": lambda params, **kwargs: optim.Lookahead(
        optim.AdamWScheduleFree(params, **kwargs), 0.5, 3
    ),
    "Combined": combined(max_grad_norm=1.0),
}


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_wrappers(make):
    assert_passes(make, "c", dtypes=[torch.float32])
    assert_passes(make, "eager", checks=["dtypes", "resume"])


@pytest.mark.parametrize("name", ["Lookahead", "Scout", "Combined"])
@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_wrappers_in_storage_formats(name, rounding):
    options = {"rounding": rounding, "state_dtype": torch.int8, "dtypes": [torch.bfloat16]}
    assert_passes(STACKS[name], "eager", checks=["resume", "loading", "copies"], **options)


@pytest.mark.parametrize("wrap", [optim.Lookahead, optim.Scout, optim.Combined])
def test_wrappers_around_torchs_optimizer(wrap):
    checks = ["closure", "layouts", "version_counter", "copies", "schedulers", "grad_scaler"]
    report = check_optimizer(lambda params: wrap(torch.optim.SGD(params, 0.01, 0.9)), checks=checks)
    assert {result.status for result in report.results} == {"passed"}, str(report)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"fused": True, "max_grad_norm": 1.0, "amsgrad": True}),
        ("AdamW", {"lr": torch.tensor(0.01), "maximize": True, "state_dtype": torch.bfloat16}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "fused": True}),
        ("Prodigy", {"fused": True, "checks": ["grad_scaler"]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["c", "eager"])
def test_options(name, options, backend):
    assert_passes(getattr(optim, name), backend, dtypes=[torch.float32], **options)


def test_every_dtype_in_c():
    assert_passes(optim.AdamW, "c", checks=["dtypes", "resume"])


# The interpreter takes milliseconds for a launch, so the checks are divided among a few rules.
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
@pytest.mark.parametrize(
    ("name", "options", "checks"),
    [
        ("Lion", {}, ["missing_gradients", "dtypes", "moved_tensors"]),
        ("SGD", {"momentum": 0.9, "fused": True}, ["closure", "refusals", "grad_scaler"]),
        ("Lamb", {"dtypes": [torch.float32]}, ["version_counter"]),
        ("Lion", {"dtypes": [torch.bfloat16], "rounding": "kahan", "state_dtype": torch.int8}, ["portability"]),
    ],
    ids=["Lion", "SGD", "Lamb", "formats"],
)
def test_tritons_interpreter(name, options, checks):
    pytest.importorskip("triton")
    assert_passes(getattr(optim, name), "triton", checks=None if IS_EXHAUSTIVE else checks, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RULES)
def test_triton_on_a_gpu(name):
    assert_passes(getattr(optim, name), "triton", device="cuda")
