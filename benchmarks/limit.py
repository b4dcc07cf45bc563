"""The memory limit: a bare loop that makes a Plan's loads and stores, and no arithmetic."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from optdsl.runtime.rule.description import active

_BLOCK = 16384  # words

_SOURCE = """
#include <stdint.h>
uint32_t sweep(uint32_t *const *blocks, const int64_t *lengths, int64_t count, uint32_t zero, int threads) {{
    uint32_t seen = 0;
    #pragma omp parallel for schedule(dynamic, 1 + count / (64 * threads)) reduction(|:seen) num_threads(threads)
    for (int64_t block = 0; block < count; block++) {{
        uint32_t {pointers};
        const int64_t length = lengths[block];
        #pragma omp simd reduction(|:seen)
        for (int64_t i = 0; i < length; i++) {{
            const uint32_t loaded = ({loads}) & zero;
            {stores}
        }}
    }}
    return seen;
}}
"""


@cache
def _loop(streams: int, stored: int) -> Any:
    """The first `stored` streams are written back unchanged, which the compiler cannot know."""
    source = _SOURCE.format(
        pointers=", ".join(f"*s{k} = blocks[block * {streams} + {k}]" for k in range(streams)),
        loads=" ^ ".join(f"s{k}[i]" for k in range(streams)),
        stores=" ".join(f"s{k}[i] += loaded;" for k in range(stored)) or "seen |= loaded + s0[i];",
    )
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-x", "c", "-", "-o", "bare.so"]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)
        function = ctypes.CDLL(str(Path(folder) / "bare.so")).sweep
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint32, ctypes.c_int]
    return function


class BareLoop:
    """Runs over the very tensors of a generated optimizer that has taken a step. On a GPU it copies as many bytes."""

    def __init__(self, optimizer: Any) -> None:
        rule = optimizer._rule
        self.bytes = 0
        self._sweeps: list[tuple[Any, torch.Tensor, torch.Tensor]] = []
        self._gradients: list[torch.Tensor] = []
        for bucket in optimizer._last_step:
            variant = bucket.work.variant
            for sweep in (s for s in rule.step.sweeps if s.domain == "elements" and s.when(variant)):
                loads, stores = active(sweep.loads, variant), active(sweep.stores, variant)
                names = list(dict.fromkeys(stores + loads))
                rows = []
                for param in (member.param for member in bucket.members):
                    tensors = {rule.parameter: param, rule.gradient: param.grad, **optimizer.state[param]}
                    self.bytes += sum(tensors[name].nbytes for name in loads + stores)
                    self._gradients.append(param.grad)
                    rows.append([tensors[name] for name in names])
                if bucket.work.device.type == "cpu" and names:
                    self._sweeps.append((_loop(len(names), len(stores)), *_blocks(rows)))
        device = self._gradients[0].device
        self._copy = torch.empty(2, self.bytes // 2, dtype=torch.uint8, device=device) if not self._sweeps else None

    def __call__(self) -> None:
        if self._copy is not None:
            self._copy[0].copy_(self._copy[1])
        for function, pointers, lengths in self._sweeps:
            function(pointers.data_ptr(), lengths.data_ptr(), len(lengths), 0, torch.get_num_threads())


def _blocks(rows: list[list[torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor]:
    pointers, lengths = [], []
    for tensors in rows:
        (size,) = {tensor.nbytes for tensor in tensors}  # the loop takes one word of each at a time
        for start in range(0, size // 4, _BLOCK):
            pointers.append([tensor.data_ptr() + 4 * start for tensor in tensors])
            lengths.append(min(_BLOCK, size // 4 - start))
    return torch.tensor(pointers), torch.tensor(lengths)
