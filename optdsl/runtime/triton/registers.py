"""Decides, by compiling it, whether a kernel for an NVIDIA GPU gets a limit on its registers.

Left to itself, ptxas sometimes spills a few registers to reach a round number. Given a limit it does not, but it takes
the limit as leave to use more of them, and then fewer programs fit on a multiprocessor. For a sweep with coded state,
which is one warp, it takes 120 and more where 64 would do.
"""

from typing import Any

import torch

from optdsl.runtime.triton.jit import INTERPRETED

LIMIT = 168  # of a thread, so that three programs of 128 threads fit on a multiprocessor
CODED_LIMITS = 64, 80, 128  # so that 32 warps fit, or 24, or 16
FEW_SPILLS = 8  # words. So few fall outside the loop for aligned tensors, which needs fewer registers than the other


def usage(function: Any, tables: Any, arguments: dict[str, Any]) -> tuple[int, int]:
    """How many words a thread spills, and its registers, as the driver reports them."""
    compiled = function.run(tables, grid=(1,), warmup=True, **arguments)
    compiled[1, 1, 1]  # asking for its launcher loads it
    return compiled.n_spills, compiled.n_regs


def decide(function: Any, tables: Any, arguments: dict[str, Any]) -> None:
    """Adds `maxnreg` to a kernel's arguments, at its first launch."""
    if "maxnreg" in arguments or INTERPRETED or torch.version.hip:
        return
    for limit in CODED_LIMITS if "LAYOUT" in arguments and arguments["LAYOUT"].coded else ():
        if usage(function, tables, arguments | {"maxnreg": limit})[0] <= FEW_SPILLS:
            arguments["maxnreg"] = limit
            return
    spills, registers = free = usage(function, tables, arguments | {"maxnreg": None})
    helps = (spills or registers > LIMIT) and usage(function, tables, arguments | {"maxnreg": LIMIT}) < free
    arguments["maxnreg"] = LIMIT if helps else None
