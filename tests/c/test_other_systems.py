"""The C sources compile for the systems that these tests do not run on."""

import os
from pathlib import Path

import optdsl_generated
import pytest
import torch

from optdsl.runtime.c import cpus, products, snapshot, toolchain
from tests.c.sources import kernel_source, needs_zig

pytestmark = needs_zig

# To link, zig first builds each system's C runtime, which takes a minute for Windows.
IS_THOROUGH = bool(os.environ.get("OPTDSL_TEST_ALL"))
ARM64, X86_64 = 0xAA64, 0x8664
# How a file names its format and its architecture: ELF, Mach-O and COFF.
SYSTEMS = {
    "aarch64-linux-gnu": lambda data: data[:4] == b"\x7fELF" and data[18] == 183,
    "aarch64-macos": lambda data: data[:8] == bytes.fromhex("cffaedfe0c000001"),
    "x86_64-windows-gnu": lambda data: machine_of_windows_file(data) == X86_64,
    "aarch64-windows-gnu": lambda data: machine_of_windows_file(data) == ARM64,
}
# Between them they use every header: halves, codes, remainders, rows and columns, and random draws.
KERNELS = [
    ("AdamW", torch.float16, {"state_dtype": torch.int8, "rounding": "kahan"}),
    ("Adafactor", torch.bfloat16, {"rounding": "stochastic"}),
    ("SGLD", torch.float64, {}),
    *((name, torch.float32, {}) for name in optdsl_generated.__all__ if IS_THOROUGH),
]


def machine_of_windows_file(data):
    start = int.from_bytes(data[60:64], "little") + 4 if data[:2] == b"MZ" else 0
    return int.from_bytes(data[start : start + 2], "little")


def assert_compiles(source, defines, system, exported, folder):
    (file := folder / "kernel.c").write_text(source, encoding="utf-8")
    flags = ("-target", system, "-Werror=implicit-function-declaration", *["-c"] * (not IS_THOROUGH))
    zig = toolchain.Compiler(tuple(toolchain._zig()[0]), "zig")
    zig.compile(file, defines, cpus.Target(system, (flags,)), output := folder / "kernel.out")
    assert SYSTEMS[system](data := output.read_bytes())
    assert all(name in data for name in exported)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize(("name", "dtype", "options"), KERNELS, ids=[name for name, *_ in KERNELS])
def test_a_kernel(system, name, dtype, options, tmp_path):
    assert_compiles(*kernel_source(name, dtype, **options), system, [b"od_run", b"od_measure_gradients"], tmp_path)


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_check_of_tensors(system, tmp_path):
    assert_compiles(Path(snapshot._SOURCE).read_text(encoding="utf-8"), (), system, [b"od_look"], tmp_path)


def test_the_matrix_product(tmp_path):
    source, flags = products._SOURCE.read_text(encoding="utf-8"), (*products._FLAGS, "-DOD_WIDE=0")
    assert_compiles(source, flags, "x86_64-windows-gnu", [b"od_add_product"], tmp_path)
