"""Wrappers and Combined on sharded parameters, in real processes."""

import os
import subprocess
import sys
from pathlib import Path


def test_four_ranks_give_the_single_process_result(tmp_path):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    logs, ranks = [tmp_path / f"rank{rank}.log" for rank in range(4)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.wrappers.sharded", str(rank), str(tmp_path)]
            with log.open("w") as output:
                ranks.append(
                    subprocess.Popen(
                        command, cwd=Path(__file__).parents[2], env=environment, stdout=output, stderr=output
                    )
                )
        statuses = [process.wait(timeout=300) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert statuses == [0] * 4, "\n".join(log.read_text() for log in logs)
