"""Runs the command line in this process, which saves importing torch for each command."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from optdsl.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def optdsl(*arguments, merged=False):
    out = io.StringIO()
    err = out if merged else io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    outcome = optdsl(*arguments)
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome.out


def python(*arguments, **environment):
    """A process of its own, for what depends on imports, streams or the environment."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )


def spec(body, signature="p, g, *, lr=0.1", name="Mine"):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return f"from optdsl.lang import *\n\n\n@rule\ndef {name}({signature}):\n{lines}"
