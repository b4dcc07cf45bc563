"""CUDA graphs: torch's own on a GPU, and a model of a stream on the CPU."""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optdsl.runtime.backend import capture as capturing
from optdsl.runtime.backend.scratch import Scratch
from optdsl.runtime.triton import runner

aten = torch.ops.aten


class Stream(TorchDispatchMode):
    """Queues launches and torch operations as a device does. What the host writes meanwhile is written at once."""

    def __init__(self):
        super().__init__()
        self._queue = []
        self._scratch = []  # a device's queue has its addresses, and this one has views, whose memory steps free

    @contextlib.contextmanager
    def recording(self):
        launch = runner.launch
        with (
            mock.patch.object(runner, "launch", lambda *given: self._queue.append(partial(launch, *given))),
            mock.patch.object(Scratch, "free", lambda scratch: self._scratch.extend(scratch._buffers)),
            self,
        ):
            yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = partial(function, *args, **kwargs or {})
        assert function is not aten._local_scalar_dense.default, "the host waits for the device"
        fills_staging = function is aten.copy_.default and not args[1].untyped_storage().resizable()
        if fills_staging or function.is_view or function.namespace == "profiler" or "empty" in function.name():
            return call()
        if function._schema.is_mutable:
            self._queue.append(call)
            return args[0] if function._schema.returns else None
        result = call()
        if results := [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]:
            self._queue.append(lambda: torch._foreach_copy_(results, tree_leaves(call())))
            for each in results:
                each.fill_(torch.nan if each.is_floating_point() else 0)
        return result

    def replay(self):
        for buffer, size in self._scratch:
            buffer.resize_(size)
        with runner._launching_on(torch.device("cpu")):
            for call in self._queue:
                call()


def pretending_to_capture():
    return mock.patch.object(capturing, "is_capturing", return_value=True)


def capture(function, device):
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function()
        return graph
    stream = Stream()
    with pretending_to_capture(), stream.recording():
        function()
    return stream
