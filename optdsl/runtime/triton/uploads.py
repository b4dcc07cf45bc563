"""Gets tables from the host to the device without waiting for it, also inside a CUDA graph."""

from array import array
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from optdsl.runtime.commit import outside_inference_mode

_DTYPES = {"d": torch.float64, "q": torch.int64, "i": torch.int32}


class Uploader:
    """Copies tables to one device through pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_capturing = False
        self._captured: list[torch.Tensor] = []  # every replay copies from these again

    def empty(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        with outside_inference_mode():  # a later step may write to it from outside that mode
            return torch.empty(max(size, 1), dtype=dtype, device=self.device)

    def send(self, values: "array[Any]", target: torch.Tensor | None = None) -> torch.Tensor:
        dtype = _DTYPES[values.typecode]
        target = self.empty(len(values), dtype) if target is None else target
        if values:
            # A new buffer each time: torch hands pinned memory out again only when the copies from it have ended.
            staged = torch.empty(len(values), dtype=dtype, device="cpu", pin_memory=self.device.type == "cuda")
            target.copy_(staged.copy_(torch.frombuffer(values, dtype=dtype)), non_blocking=True)
            if self.is_capturing:
                self._captured.append(staged)
        return target


class StepTable:
    """The gradients' addresses and the numbers, which change from step to step and go to the device in one copy.

    A graph gets a table of its own, which no later step changes.
    """

    def __init__(self, uploader: Uploader) -> None:
        self._uploader = uploader
        self._parts: tuple[torch.Tensor, ...] = ()  # the whole table, its addresses and its numbers
        self._sent = array("q")
        self._overwritten: list[slice] = []  # the places of the numbers to which tensors have been copied since

    def holding(
        self, addresses: "array[int]", numbers: "array[float]", tensors: Sequence[tuple[slice, torch.Tensor]] | None
    ) -> tuple[torch.Tensor, ...]:
        """The two parts, with each of `tensors` in its places among the numbers. With None, no number will be read.

        Tensors are copied on the device, so nothing waits, and a replay sees what they hold by then.
        """
        # Triton compiles a kernel for the alignment of its tables, so the numbers start at a multiple of 16 bytes.
        words = addresses + addresses[: len(addresses) % 2]
        start, places = len(words), self._overwritten if tensors is None else list(map(itemgetter(0), tensors))
        words.frombytes(numbers.tobytes())
        if self._uploader.is_capturing or not self._parts:
            table = self._uploader.send(words)
            with outside_inference_mode():
                parts: tuple[torch.Tensor, ...] = table, table[:start], table[start:].view(torch.float64)
        else:
            parts = self._parts
            if words != self._sent or places != self._overwritten:
                self._uploader.send(words, parts[0])
        if not self._uploader.is_capturing:
            self._parts, self._sent, self._overwritten = parts, words, places
        for where, tensor in tensors or ():
            parts[2][where].copy_(tensor.reshape(()), non_blocking=tensor.device.type == parts[0].device.type)
        return parts[1:]
