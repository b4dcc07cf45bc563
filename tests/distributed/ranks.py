"""Runs test functions on real ranks, joined by gloo on loopback. A group is started once and serves many tests."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

_PATIENCE = 240  # seconds; a rank that waits for another in vain gives up after half of that
_PRELOADED = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "optdsl.runtime.optimizer",
]
_groups = {}


def _serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    # As in conftest.py.
    importlib.import_module("optdsl.runtime.seeds").default_seed = lambda groups: 0
    importlib.import_module("optdsl.runtime.c.toolchain").FLAGS += ("-O1",)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=_PATIENCE / 2), size, rank)
    while True:
        module, name, arguments = connection.recv()
        try:
            inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            dist.barrier()  # also fails if the ranks have fallen out of step
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank} of {size}:\n{traceback.format_exc()}")


class _Group:
    def __init__(self, size):
        # Importing torch is most of what a process costs, and a fork server pays that once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, size, f"{self._folder.name}/store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)

    def run(self, *task):
        """Returns the first failure."""
        for connection in self._connections:
            connection.send(task)
        waiting, deadline = set(self._connections), time.monotonic() + _PATIENCE
        while waiting:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                return "the ranks hang"
            for connection in ready:
                try:
                    if failure := connection.recv():
                        return failure
                except EOFError:
                    return "a rank died"
                waiting.remove(connection)
        return None

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def run_on_ranks(size, function, **arguments):
    """`function` must be reachable by its name in its module, and `arguments` must pickle."""
    if size not in _groups:
        _groups[size] = _Group(size)
    if failure := _groups[size].run(function.__module__, function.__name__, arguments):
        _groups.pop(size).stop()
        pytest.fail(failure, pytrace=False)


def on_ranks(size):
    """The decorated test's body runs on every rank."""

    def decorate(function):
        @functools.wraps(function)
        def test(**arguments):
            run_on_ranks(size, function, **arguments)

        return test

    return decorate


@atexit.register
def stop_all():
    while _groups:
        _groups.popitem()[1].stop()
