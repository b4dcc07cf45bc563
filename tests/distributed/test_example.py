"""The example for torchrun."""

import os
import re
import subprocess
import sys

import pytest

from examples import sharded


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint")
def test_two_processes_follow_one_which_then_resumes_their_run(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", sharded.__file__, "--steps=10", f"--checkpoint={tmp_path}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+), on ", result.stdout)}
    losses |= sharded.main(["--steps=15", f"--checkpoint={tmp_path}"])
    unbroken = sharded.main(["--steps=15"])
    assert list(losses) == [5, *range(10, 16)]
    # Muon iterates in bfloat16, where another order of the gradient's sums now and then changes a last bit.
    assert losses == pytest.approx({step: unbroken[step] for step in losses}, abs=2e-3)
    assert unbroken[15] < unbroken[1] - 1
