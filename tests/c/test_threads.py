"""C kernels on torch's threads: the floating-point mode of each, and forks, which lack them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from optdsl.optim import SGD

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


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, torch does not survive a fork")
@pytest.mark.parametrize("imported_before", ["optdsl.optim", "torch"])
def test_a_process_forked_before_the_first_step_does_not_hang(imported_before):
    command = [sys.executable, "-m", "tests.c.forked", imported_before]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_process_that_is_no_fork_keeps_its_threads():
    script = "from optdsl.runtime.c import forks; print(forks.is_forked())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
