"""Knows whether this process is a fork, in which the OpenMP runtime may wait for threads that only the parent has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_FLAGS_FIELD = 6  # of those after the command's name, in proc_pid_stat(5)
_PF_FORKNOEXEC = 0x40


def _was_forked_before_import() -> bool:
    """Whether a fork came before our hook was set. Linux marks a process that has not called `exec` since a fork."""
    with suppress(OSError, ValueError, IndexError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[_FLAGS_FIELD]) & _PF_FORKNOEXEC)
    return False


_is_forked = _was_forked_before_import()


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    return _is_forked


@contextmanager
def one_thread_if_forked() -> Iterator[None]:
    """In a fork, use one thread for our own tensors, which may be large enough for threads when the user's are not."""
    if not _is_forked or (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
