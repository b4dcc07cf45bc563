"""Gets tables from the host to the device without waiting for it, also inside a CUDA graph."""

from array import array
from collections.abc import Sequence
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


class ChangingTable:
    """A table that may differ from step to step. A graph gets a copy of its own, which no later step changes."""

    def __init__(self, uploader: Uploader) -> None:
        self._uploader = uploader
        self._table: torch.Tensor | None = None
        self._sent: tuple[bytes, list[slice]] | None = None

    def holding(self, values: "array[Any]", tensors: Sequence[tuple[slice, torch.Tensor]] = ()) -> torch.Tensor:
        """The table with `values`, and each of `tensors` in its places.

        Tensors are copied on the device, so nothing waits, and a replay sees what they hold by then.
        """
        content = values.tobytes(), [places for places, _ in tensors]
        if self._uploader.is_capturing:
            table = self._uploader.send(values)
        elif self._table is None or content != self._sent:
            self._table, self._sent = (table := self._uploader.send(values, self._table)), content
        else:
            table = self._table
        for places, tensor in tensors:
            table[places].copy_(tensor.reshape(()), non_blocking=tensor.device.type == table.device.type)
        return table
