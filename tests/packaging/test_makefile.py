"""The Makefile's check of Python's version."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("goal", ["demo", "test", "test-newest"])
def test_an_old_python_is_refused_before_anything_is_made(goal, tmp_path):
    old = tmp_path / "python"
    old.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "Python 3.9.2"\n')
    old.chmod(0o755)
    command = ["make", goal, f"PYTHON={old}", *(f"{name}={tmp_path / name}" for name in ("VENV", "NEWEST_VENV"))]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0
    assert f"needs Python 3.11 or later, but '{old}' is Python 3.9.2" in result.stderr
    assert list(tmp_path.iterdir()) == [old]
