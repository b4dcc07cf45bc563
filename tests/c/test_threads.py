"""C kernels on torch's threads: the floating-point mode of each, and forks, which lack them."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from optdsl.optim import SGD, Adafactor, Lamb
from optdsl.runtime.c import launcher
from tests.runtime.helpers import make_params
from tests.support.same_bits import assert_same_bits

SIZE = 1 << 22
SUBNORMAL = 1e-40


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(SIZE).exp()  # a thread inherits the mode in which it is started
    yield
    torch.set_flush_denormal(False)
    torch.set_num_threads(before)


def count_nonzero_bits(tensor):
    return int(tensor.detach().view(torch.int32).count_nonzero())


def test_every_thread_flushes_as_the_caller_does_and_only_for_the_sweep(two_threads):
    param = torch.zeros(SIZE, requires_grad=True)
    param.grad = torch.full_like(param, -SUBNORMAL)
    optimizer = SGD([param], lr=1.0, backend="c")
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormal numbers")
    for _ in range(20):
        optimizer.step()
    assert count_nonzero_bits(param) == 0
    torch.set_flush_denormal(False)
    assert count_nonzero_bits(param.grad * 2) == SIZE  # torch's own work on those threads is as it was
    optimizer.step()
    assert torch.equal(param, -param.grad)


@pytest.mark.parametrize("cls", [Lamb, Adafactor])
def test_small_tensors_get_the_same_bits_a_tensor_at_a_time_as_a_stage_at_a_time(cls, two_threads, monkeypatch):
    def train():
        params = make_params([(96, 64), (0, 3), (300, 200), (7,), (128, 256), (2, 129, 128)] * 4)
        optimizer = cls(params, backend="c")
        for _ in range(2):
            optimizer.step()
        return params, optimizer.state_dict()

    together = train()
    monkeypatch.setattr(launcher.CRunner, "_can_wait", lambda *_: False)
    torch.set_num_threads(1)
    assert_same_bits(together, train())


INTELS = Path(sys.prefix, "lib", "libiomp5.so")  # from the package intel-openmp


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
@pytest.mark.parametrize("vendor", ["LLVM", "Intel"])
def test_threads_come_from_the_openmp_runtime_that_torch_is_bound_to(vendor):
    runtime = ctypes.util.find_library("omp") if vendor == "LLVM" else INTELS.exists() and str(INTELS)
    if not runtime:
        pytest.skip(f"needs {vendor}'s OpenMP runtime")
    command, environment = [sys.executable, "-m", "tests.c.on_runtime", runtime], os.environ | {"LD_PRELOAD": runtime}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, torch does not survive a fork")
@pytest.mark.parametrize("imported_before", ["optdsl.optim", "torch"])
def test_a_process_forked_before_the_first_step_does_not_hang(imported_before):
    command = [sys.executable, "-m", "tests.c.forked", imported_before]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_process_that_is_no_fork_keeps_its_threads():
    script = "from optdsl.runtime.c import forks; print(forks.is_forked())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
