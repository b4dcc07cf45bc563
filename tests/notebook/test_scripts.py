"""`@rule` in a script: sent to a spawned process, and where Python keeps no source."""

import os
import subprocess
import sys
import tempfile

import pytest

from tests.cli.running import spec

SCRIPT = """
import multiprocessing

import torch

from mine import Mine
from optdsl.lang import rule


@rule
def Local(p, g, *, lr=0.25):
    p = p - lr * g


def step(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    return weight.item()


def there_and_back(optimizers):
    return [step(optimizer) for optimizer in optimizers], optimizers[0].backends_used


if __name__ == "__main__":
    optimizers = [Mine([torch.zeros(1, requires_grad=True)], lr=0.5), Local([torch.zeros(1)], backend="eager")]
    print([step(optimizer) for optimizer in optimizers])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(there_and_back, [optimizers]))
        pool.close()
        pool.join()
"""


def test_an_optimizer_goes_on_in_a_spawned_process(tmp_path):
    (tmp_path / "mine.py").write_text(spec("total_g = total_g + g\np = p - lr * total_g", "p, g, total_g, *, lr=0.1"))
    (tmp_path / "train.py").write_text(SCRIPT)
    with tempfile.TemporaryDirectory() as scratch:  # `tmp_path` is too long for multiprocessing's socket
        command, environment = [sys.executable, "train.py"], os.environ | {"TMPDIR": scratch}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.stdout == "[-0.5, -0.25]\n([-1.5, -0.5], {'c'})\n", result.stderr
        assert not [name for name in os.listdir(scratch) if name.startswith("optdsl-")]


def test_without_source_the_error_says_what_to_do():
    with pytest.raises(Exception, match="no source for 'Mine'") as caught:
        exec(spec("p = p - lr * g"), {})
    assert "define it in a file or a notebook cell" in str(caught.value)
