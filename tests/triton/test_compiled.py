"""What the compilers make of the kernels, for GPUs that need not be there.

The core rules are compiled for all targets, and a sample of the others for one. With OPTDSL_ALL_TARGETS=1, every rule
is compiled for all of them, which takes some minutes.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from optdsl.runtime.triton import registers
from tests.triton.problem import CATALOGUE, find

TARGETS = ["sm_80", "sm_90", "gfx942"]
EVERYWHERE = (
    CATALOGUE if os.environ.get("OPTDSL_ALL_TARGETS") else ["AdamW", "Lamb", "Lars", "Lion", "RAdam", "RaLars", "SGD"]
)
# One of each kind: row sums, a transcendental, further methods, totals, torch code, branches on the count and draws.
SAMPLE = ["Adafactor", "AdamAtan2", "AdamP", "AdamWScheduleFree", "Prodigy", "NorMuon", "SOAP", "SGLD"]
# libdevice builds its functions, the remainder too, from fused multiply-adds and approximations.
USES_LIBDEVICE = ("AdamAtan2", "MADGRAD", "Exact", "Transcendental")


class Case(NamedTuple):
    rule: str
    target: str
    storage: str = "fp32"
    varied: bool = False  # a matrix and other hyperparameters, where the default is a vector if the rule takes one
    shape: tuple[int, ...] = ()  # in place of either

    def __str__(self):
        return "-".join([self.rule, self.target, self.storage, *map(str, self.shape)])


def targets(index, rule):
    return TARGETS if rule in EVERYWHERE else [TARGETS[index % 2]] if rule in SAMPLE else []


RULE_CASES = [
    Case(rule, target, varied=target != "sm_90" or rule not in EVERYWHERE)
    for index, rule in enumerate(CATALOGUE)
    for target in targets(index, rule)
]
WIDE_ADAFACTOR = Case("Adafactor", "sm_90", shape=(64, 512))
OTHER_CASES = [
    Case("Exact", "sm_90"),
    Case("Exact", "gfx942"),
    Case("Transcendental", "sm_80", "fp64"),
    Case("Transcendental", "gfx942"),
    Case("Reductions", "gfx942", varied=True),
    Case("AdamW", "sm_90", "bf16"),
    Case("AdamW", "sm_90", "bf16 kahan"),
    Case("AdamW", "sm_80", "fp16 kahan"),
    Case("AdamW", "sm_80", "fp16 stochastic"),
    Case("AdamW", "sm_80", "bf16 8-bit", varied=True),
    Case("AdamW", "gfx942", "bf16 8-bit", varied=True),
    Case("AdamW", "sm_90", "bf16 4-bit", varied=True),
    Case("AdamW", "gfx942", "bf16 4-bit", varied=True),
    Case("Adan", "sm_90", "bf16 8-bit", shape=(64, 512)),
    Case("AdamW", "sm_90", "bf16 8-bit", shape=(64, 512)),
    Case("Adafactor", "sm_90", shape=(64, 64, 1, 1)),
    Case("Adafactor", "gfx942", shape=(64, 64, 1, 1)),
    Case("Reductions", "sm_90", shape=(64, 3, 3)),
    WIDE_ADAFACTOR,
]
CASES = RULE_CASES + OTHER_CASES
NVIDIA = [case for case in CASES if case.target != "gfx942"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The kernels that each case launches. The cache is empty, or `ptxas` would not run."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    run = subprocess.run(
        [sys.executable, "-m", "tests.triton.compile_kernels"],
        input=json.dumps([case._asdict() for case in CASES]),
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    lines = run.stdout.splitlines()
    assert run.returncode == 0, f"after {len(lines)} of {len(CASES)} cases: {run.stderr}"
    return dict(zip(CASES, map(json.loads, lines), strict=True))


def sweeps(kernels):
    found = [kernel for kernel in kernels if kernel["name"].endswith(("_elements", "gradient_squares"))]
    assert found
    return found


def count(kernel, *parts):
    return sum(n for name, n in kernel["instructions"].items() if any(part in name for part in parts))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_kernel_spills_but_for_a_few_words_beside_coded_state(compiled, case):
    assert compiled[case]
    for kernel in compiled[case]:
        may_spill = kernel["maxnreg"] in registers.CODED_LIMITS and kernel["words_on_stack"] <= registers.FEW_SPILLS
        assert may_spill or not kernel["spills"], kernel["name"]


@pytest.mark.parametrize("case", RULE_CASES, ids=str)
def test_each_tensor_moves_16_bytes_at_a_time(compiled, case):
    for kernel in sweeps(compiled[case]):
        # Beside float32, four elements of 16-bit scratch are 8 bytes.
        words = "24" if any(entry.width for entry in find(case.rule)._rule.step.scratch.values()) else "4"
        loads = (name for n in words for name in (f"ld.global.v{n}.b32", f"load_dwordx{n}"))
        stores = (name for n in words for name in (f"st.global.v{n}.b32", f"store_dwordx{n}"))
        assert count(kernel, *loads) >= kernel["tensors_loaded"] > 0, kernel["name"]
        assert count(kernel, *stores) >= kernel["tensors_stored"], kernel["name"]
    assert any(kernel["tensors_stored"] for kernel in compiled[case])


@pytest.mark.parametrize("case", [case for case in NVIDIA if "16" in case.storage], ids=str)
def test_so_do_16_bit_weights(compiled, case):
    (kernel,) = sweeps(compiled[case])
    floats = 1 if "-bit" in case.storage else 3
    assert count(kernel, "ld.global.v4.b32") >= floats + 1
    assert count(kernel, "st.global.v4.b32") >= floats


@pytest.mark.parametrize("case", [case for case in NVIDIA if case.rule not in USES_LIBDEVICE], ids=str)
def test_sweeps_are_ieee_float32(compiled, case):
    for kernel in sweeps(compiled[case]):
        # Hyperparameters and the step count arrive as float64, once for each tile.
        in_float64 = {name for name in kernel["instructions"] if "f64" in name}
        assert in_float64 <= {"cvt.rn.f32.f64", "cvt.rzi.s64.f64"}, kernel["name"]
        assert not count(kernel, "mad.rn", "ftz", "div.approx"), kernel["name"]  # they lose subnormals, or the range
        assert "-bit" in case.storage or not count(kernel, "approx", "div.full"), kernel["name"]
        assert "-bit" in case.storage or not count(kernel, "fma"), kernel["name"]  # codes have some that are exact
        # `ptxas` may fuse a multiply and an add that name no rounding.
        assert not count(kernel, "mul.f32", "add.f32", "sub.f32"), kernel["name"]


@pytest.mark.parametrize("case", [case for case in NVIDIA if "-bit" in case.storage], ids=str)
def test_only_sweeps_beside_coded_state_approximate(compiled, case):
    (sweep,) = sweeps(compiled[case])
    assert count(sweep, "sqrt.approx.f32") and count(sweep, "div.full.f32")
    assert not count(sweep, "sqrt.rn", "div.rn")
    assert sweep["maxnreg"] in {"Adan": [128], "AdamW": [64] if "8-bit" in case.storage else [64, 80]}[case.rule]
    scalars = [kernel for kernel in compiled[case] if kernel["name"].startswith("scalars")]
    assert scalars and not any(count(kernel, "approx.f32", "div.full") for kernel in scalars)


def test_the_instructions_that_are_ruled_out_would_be_seen(compiled):
    kernels = compiled[Case("Transcendental", "sm_80", "fp64")]
    assert all(count(sweeps(kernels)[0], part) for part in ("f64", "fma", "ftz", "approx"))


def test_a_kernel_that_does_not_spill_gets_no_limit_on_its_registers(compiled):
    for storage in "fp32", "bf16":
        assert [kernel["maxnreg"] for kernel in compiled[Case("AdamW", "sm_90", storage)]] == [None, None]
    (sweep,) = sweeps(compiled[Case("AdamW", "sm_90")])
    assert sweep["registers"] <= 48, "ten programs fit on a multiprocessor"


def test_threads_of_a_plain_sweep_never_wait_for_each_other(compiled):
    for case in Case("AdamW", "sm_90"), Case("AdamW", "sm_90", "bf16"):
        assert not count(sweeps(compiled[case])[0], "bar.sync", "shared")


def test_nor_do_those_of_a_sweep_along_rows_and_columns_until_its_tile_ends(compiled):
    assert [kernel["barriers_in_loop"] for kernel in sweeps(compiled[WIDE_ADAFACTOR])] == [0, 0, 0]
    assert sweeps(compiled[Case("AdamW", "sm_80", "fp16 kahan")])[0]["barriers_in_loop"], "where widths are mixed"
