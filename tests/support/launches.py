"""Lets a test stand between a step and its C kernels."""

from functools import partial

from optdsl.runtime.c.launcher import CRunner


def intercept_launches(monkeypatch, around):
    """Steps that are prepared from now on call `around(runner, launch)` in place of each launch."""
    bind = CRunner.bind_launches
    monkeypatch.setattr(
        CRunner, "bind_launches", lambda runner, index: [partial(around, runner, call) for call in bind(runner, index)]
    )
