"""Pinned host memory for the state of a GPU's parameters.

A tensor in it is a tensor of the GPU, whose addresses lead across the bus. So kernels and torch's operations reach it
as they reach any other, and in the order of the stream: whoever reads it sees finished values.
"""

import contextlib
import mmap
import os
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.params import strides

_ALIGNMENT = 512  # bytes, as torch's allocator has it
_PORTABLE_AND_MAPPED = 3  # the flags of cudaHostRegister
_CGROUP = Path("/sys/fs/cgroup")


def applies_to(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def can_map(device: torch.device) -> bool:
    return device.type == "cuda"


class _Allocation:
    """Pinned memory of an exact size: torch's allocator would round it up to a power of two, and never give it back."""

    def __init__(self, size: int, device: torch.device) -> None:
        try:
            # The system would promise any size, and end the process when pinning touches the pages.
            if size > (free := _free_bytes()):
                raise OSError(f"only {free:,} are free")
            # Shared, so that a forked DataLoader worker copies none of it.
            self.memory = mmap.mmap(-1, size)
            self.address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
            _pin(self.address, size, device)
        except OSError as error:
            raise RuntimeError(f"offload_state needs {size:,} bytes of pinned host memory, but {error}") from None
        weakref.finalize(self, _unpin, self.address, device, os.getpid(), self.memory).atexit = False
        self.used = 0


class _Piece:
    """The part of an allocation that one tensor has. That tensor keeps it alive."""

    def __init__(self, allocation: _Allocation, size: int) -> None:
        self._allocation, self._offset, self._size = allocation, allocation.used, size
        allocation.used += _padded(size)
        self.address = allocation.address + self._offset
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }

    def on_host(self) -> Tensor:
        return torch.frombuffer(self._allocation.memory, dtype=torch.uint8, count=self._size, offset=self._offset)

    def on_device(self, device: torch.device) -> Tensor:
        return torch.as_tensor(self, device=device)


_pieces: weakref.WeakValueDictionary[int, _Piece] = weakref.WeakValueDictionary()  # by address
_dropped: list[tuple[int, torch.device, mmap.mmap]] = []  # mapped until the device has finished with it


class Pool:
    """One allocation for each device, with room for tensors of the given numbers of bytes."""

    def __init__(self, sizes: Iterable[tuple[torch.device, int]]) -> None:
        totals = Counter[torch.device]()
        for device, size in sizes:
            totals[device] += _padded(size)
        self._allocations = {device: _Allocation(size, device) for device, size in totals.items() if size}

    def zeros_like(self, like: Tensor, device: torch.device) -> Tensor:
        """`like` must have no gaps. Each tensor has a storage of its own, so saving one does not save the pool."""
        if not like.numel():
            return torch.empty_like(like, device=device)
        piece = _Piece(self._allocations[device], like.nbytes)
        _pieces[piece.address] = piece
        return piece.on_device(device).view(like.dtype).as_strided(like.shape, like.stride())


def holds(value: Any) -> bool:
    return _piece_of(value) is not None


def for_saving(value: Any) -> Any:
    """Offloaded state as a tensor of the CPU in the same memory, so that no copy or later load puts it on the GPU."""
    if (piece := _piece_of(value)) is None:
        return value
    torch.get_device_module(value.device).synchronize(value.device)
    return piece.on_host().view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


def all_for_saving(states: Mapping[Any, Mapping[str, Any]]) -> dict[Any, dict[str, Any]]:
    return {param: {key: for_saving(value) for key, value in entries.items()} for param, entries in states.items()}


def staged(tensor: Tensor) -> Tensor:
    """A copy on the device of what is offloaded, for a product, which reads each element many times."""
    return tensor.clone() if holds(tensor) else tensor


def _piece_of(value: Any) -> _Piece | None:
    if not (_pieces and strides.has_address(value) and value.layout is torch.strided and applies_to(value.device)):
        return None
    return _pieces.get(value.untyped_storage().data_ptr())


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _free_bytes() -> int:
    free = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text("ascii"))[0])
    with contextlib.suppress(OSError, ValueError):  # only a container has a limit
        limit, usage = ((_CGROUP / name).read_text("ascii") for name in ("memory.max", "memory.stat"))
        held = re.findall(r"^(?:anon|shmem) (\d+)", usage, re.MULTILINE)  # cached files would make way
        return min(free, int(limit) - sum(map(int, held)))
    return free


def _pin(address: int, size: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if int(status := runtime.cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)):
            # CUDA keeps the error for whoever asks next, and torch asks after a launch.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            raise OSError(f"the driver refused them ({runtime.cudaGetErrorString(status)})")


def _unpin(address: int, device: torch.device, process: int, memory: mmap.mmap) -> None:
    """Waiting for the device would break the capture of a graph, so memory that is dropped then goes with the next."""
    _dropped.append((address, device, memory))
    while _dropped and os.getpid() == process and not torch.cuda.is_current_stream_capturing():
        address, device, memory = _dropped.pop()
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
