"""A first C step in a fork of a process whose OpenMP threads are running. test_threads.py runs it on its own."""

import faulthandler
import importlib
import os
import sys

import torch

PATIENCE = 90  # seconds, after which the child counts as hung


def first_step():
    from optdsl import optim

    # Each is too small for torch to use threads, and together they are enough for a kernel to.
    params = [torch.zeros(32, 32, requires_grad=True) for _ in range(128)]
    for param in params:
        param.grad = torch.ones_like(param)
    for cls in (optim.AdamW, optim.Adafactor):
        cls(params, backend="c").step()
    assert all((param < 0).all() for param in params)
    assert torch.get_num_threads() == 2


if __name__ == "__main__":
    importlib.import_module(sys.argv[1])
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    if os.fork() == 0:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        first_step()
        os._exit(0)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
