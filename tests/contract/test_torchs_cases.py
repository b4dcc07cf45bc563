"""AdamW and SGD against the inputs and error cases that PyTorch ships for its own optimizers."""

import subprocess
import sys
from pathlib import Path


def test_adamw_and_sgd():
    script = Path(__file__).with_name("torchs_cases.py")
    result = subprocess.run([sys.executable, script, "AdamW", "SGD"], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [name for name, inputs, errors in rows if int(inputs) >= 10 and int(errors) >= 5] == ["AdamW", "SGD"]
