"""The part of running a bucket that is the same for every kind of kernel: slots, scratch and the stages' order."""

import math
from abc import abstractmethod
from array import array
from functools import partial
from typing import Any

import torch

from optdsl.interface import RUNTIME_SLOTS
from optdsl.runtime import shapes, storage
from optdsl.runtime.description import IsNew
from optdsl.runtime.kernels.tables import Tiler, build_tables
from optdsl.runtime.members import Member
from optdsl.runtime.runner import GRADIENT_COLUMN, GRADIENT_SQUARES, Columns, Inputs, Runner, Work, as_float64
from optdsl.runtime.torch_code import run_torch_code


class UnavailableError(Exception):
    """A back end cannot run here. The message is the reason."""


class KernelRunner(Runner):
    slots: torch.Tensor  # float64, a row for each member, on the device; the subclass makes it from the tables

    def __init__(self, work: Work, members: list[Member], tiler: Tiler) -> None:
        super().__init__(work, members)
        method = work.method
        self.tables = build_tables(work, members, tiler)
        self.dtype = storage.arithmetic_dtype(members[0].dtype)
        self.pointers = array("q")  # a column after another; whoever moves a parameter or state makes a new runner
        self.scratch: torch.Tensor | None = None
        self._slot_of = {key: len(RUNTIME_SLOTS) + index for index, key in enumerate(method.slots)}
        self._slot_of[GRADIENT_SQUARES] = 0
        self._scratch_of = {key: index for index, key in enumerate(method.scratch)}
        self._new_slots = [self._slot_of[key] for key, source in method.slots.items() if isinstance(source, IsNew)]
        self._has_torch_code = any(s.torch_code and s.torch_code.when(work.variant) for s in method.stages)

    @abstractmethod
    def run_stages(self, first: int, stop: int) -> None: ...

    def start(self, inputs: Inputs) -> None:
        self.inputs = inputs
        count = len(self.members)
        if not self.pointers:
            self._fill_pointers(inputs.columns)
        # The optimizer keeps the rest alive, and letting go is cheapest while the objects are in the CPU's caches.
        inputs.columns = {GRADIENT_COLUMN: inputs.columns.get(GRADIENT_COLUMN, [])}
        if inputs.gradient_pointers:
            self.pointers[GRADIENT_COLUMN * count : (GRADIENT_COLUMN + 1) * count] = inputs.gradient_pointers
        if self.tables.scratch_size:
            self.scratch = torch.empty(self.tables.scratch_size, dtype=self.dtype, device=self.work.device)

    def _fill_pointers(self, columns: Columns) -> None:
        for column in range(4 + 2 * len(self.work.rule.own_states)):
            tensors = columns.get(column)
            self.pointers.extend(map(torch.Tensor.data_ptr, tensors) if tensors else [0] * len(self.members))

    def numbers(self) -> list[Any]:
        """A launch's float64 inputs, each a number or a tensor with one."""
        inputs = self.inputs
        values = inputs.values | inputs.totals if inputs.totals else inputs.values
        skip = 0.0 if inputs.skip is None else inputs.skip
        return [inputs.gradient_factor, skip, *map(values.__getitem__, self.work.method.numbers)]

    def finish(self) -> None:
        del self.inputs
        self.scratch = None
        for slot in self._new_slots:
            self.slots[:, slot].zero_()
        self._new_slots = []

    def run_stage(self, index: int) -> None:
        self.run_stages(index, index + 1)

    def run_alone(self) -> None:
        method = self.work.method
        if not self._has_torch_code:
            self.run_stages(0, len(method.stages))
            return
        for index, stage in enumerate(method.stages):
            self.run_stage(index)
            if (code := stage.torch_code) and code.when(self.work.variant):
                for position, member in enumerate(self.members):
                    results = run_torch_code(method, code, member, partial(self.read, position))
                    self.write([(position, key, value) for key, value in results.items()])

    def slot_column(self, key: str) -> torch.Tensor:
        """A view of one number for each member."""
        return self.slots[:, self._slot_of[key]]

    def _place(self, position: int, key: str) -> torch.Tensor:
        if key in self._slot_of:
            return self.slots[position, self._slot_of[key]]
        view = shapes.viewed(self.members[position].local_shape, self.work.rule.matrix_view)
        shape = shapes.domain_shape(view, self.work.method.scratch[key].domain)
        start = self.tables.scratch_offset(position, self._scratch_of[key])
        scratch = self.scratch if self.scratch is not None else self.slots.new_empty(0, dtype=self.dtype)
        return scratch[start : start + math.prod(shape)].view(shape)

    def read(self, position: int, key: str) -> torch.Tensor | float:
        for known in (self.members[position].facts, self.inputs.totals):
            if key in known:
                return known[key]  # type: ignore[no-any-return]
        return self.inputs.values[key] if key in self.work.method.numbers else self._place(position, key)

    def write(self, items: list[tuple[int, str, torch.Tensor]]) -> None:
        places = [self._place(position, key) for position, key, _ in items]
        values = [
            torch.as_tensor(value, dtype=None if isinstance(value, torch.Tensor) else torch.float64)
            for _, _, value in items
        ]
        torch._foreach_copy_(places, values)

    def total(self, key: str) -> torch.Tensor:
        if key in self._slot_of:
            return self.slots[:, self._slot_of[key]].sum()
        return as_float64(self.read(0, key), self.work.device) * len(self.members)
