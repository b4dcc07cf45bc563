"""The command as a process: what it imports, and how it treats terminals, pipes and locales."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cli.running import optdsl, python, spec

COLOUR = re.compile(r"\x1b\[(\d+;)*3[0-8][;m]")


def imported(*arguments):
    result = python("-X", "importtime", "-m", "optdsl", *arguments)
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


def in_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | environment
    command, shown = [sys.executable, "-m", "optdsl", *arguments], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment | {"TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):  # how Linux reports that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()


@pytest.mark.parametrize("arguments", [["--help"], ["compare", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(arguments):
    modules = imported(*arguments)
    assert "click" in modules and not modules & {"torch", "sympy", "jinja2", "rich", "matplotlib"}


@pytest.mark.parametrize("command", ["check", "explain", "build"])
def test_commands_that_only_read_a_spec_import_no_torch(command):
    Path("mine.py").write_text(spec("p = p - lr * g"))
    modules = imported(command, "mine.py")
    assert "sympy" in modules and "torch" not in modules


def test_only_a_terminal_without_no_color_gets_colour():
    Path("mine.py").write_text(spec("p = p - lr * grad"))
    assert COLOUR.search(in_terminal("check", "mine.py"))
    plain = in_terminal("check", "mine.py", NO_COLOR="1")
    assert "unknown name" in plain and not COLOUR.search(plain)
    piped = python("-m", "optdsl", "check", "mine.py")
    assert piped.returncode == 1 and "unknown name" in piped.stderr and "\x1b" not in piped.stdout + piped.stderr


@pytest.mark.parametrize("options", [[], ["--code", "eager"]])
def test_a_closed_pipe_ends_the_command_quietly(options):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "optdsl", "explain", "Lion", *options]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment).stderr == b""
    os.close(writer)


def test_greek_names_survive_an_ascii_stream():
    Path("mine.py").write_text(spec("p = p - η * g", "p, g, *, η=0.1"), encoding="utf-8")
    result = python("-m", "optdsl", "explain", "mine.py", PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and r"p[t-1] - \u03b7 * g[t]" in result.stdout


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    outcome = optdsl("compare", "Lion")
    assert outcome.status == 1
    assert outcome.err == "Error: this needs matplotlib, from optdsl's extra 'plot': pip install matplotlib\n"
