"""Decides, by compiling it, whether a kernel for an NVIDIA GPU gets a limit on its registers.

Left to itself, ptxas sometimes spills a few registers to reach a round number. Given a limit it does not, but it takes
the limit as leave to use more of them, and then fewer programs fit on a multiprocessor.
"""

from typing import Any

import torch

from optdsl.runtime.triton.jit import INTERPRETED

LIMIT = 168  # of a thread, so that three programs of 128 threads fit on a multiprocessor


def usage(function: Any, tables: Any, arguments: dict[str, Any]) -> tuple[int, int]:
    """How much a thread spills, and its registers, as the driver reports them."""
    compiled = function.run(tables, grid=(1,), warmup=True, **arguments)
    compiled[1, 1, 1]  # asking for its launcher loads it
    return compiled.n_spills, compiled.n_regs


def decide(function: Any, tables: Any, arguments: dict[str, Any]) -> None:
    """Adds `maxnreg` to a kernel's arguments, at its first launch."""
    if "maxnreg" not in arguments and not (INTERPRETED or torch.version.hip):
        spills, registers = free = usage(function, tables, arguments | {"maxnreg": None})
        helps = (spills or registers > LIMIT) and usage(function, tables, arguments | {"maxnreg": LIMIT}) < free
        arguments["maxnreg"] = LIMIT if helps else None
