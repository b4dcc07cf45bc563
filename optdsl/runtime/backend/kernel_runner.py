"""The part of running a bucket that is the same for every kind of kernel: its pointers, slots and scratch."""

import math
from abc import abstractmethod
from array import array
from bisect import bisect_right
from collections import ChainMap
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any

import torch

from optdsl.interface import GRADIENT_COLUMN, RUNTIME_SLOTS, STEP_COLUMN
from optdsl.runtime import torch_private
from optdsl.runtime.backend.chunk_rows import ChunkRows
from optdsl.runtime.backend.matrix_state import MatrixState
from optdsl.runtime.backend.runner import GRADIENT_SQUARES, Call, Columns, Inputs, Runner, Work, as_float64
from optdsl.runtime.backend.stacks import Stacks
from optdsl.runtime.backend.tables import NumberTable, Tiler, build_tables
from optdsl.runtime.commit import outside_inference_mode
from optdsl.runtime.params import shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import TorchCode, Values, state_name


class KernelRunner(Runner):
    """A runner whose kernels reach all of a bucket's tensors through tables. C and Triton each extend it."""

    slots: torch.Tensor  # float64, a row for each member, on the device; the subclass makes it from the tables

    def __init__(self, work: Work, members: list[Member], inputs: Inputs, tiler: Tiler) -> None:
        super().__init__(work, members, inputs)
        method = work.method
        self.runs = members  # a parameter with chunks has a member for each run of them
        self.first_rows = list(accumulate((run.count for run in self.runs), initial=0))
        self.row_count = self.first_rows[-1]
        self._chunks = ChunkRows(members, self.first_rows) if any(member.place for member in members) else None
        self.tables = build_tables(work, self.runs, tiler)
        self.dtype = storage.arithmetic_dtype(members[0].dtype)
        # One column after another. Only that of the gradients changes, since any other move makes a new runner.
        self.pointers = array("q", [0]) * (self.row_count * work.rule.column_count)
        self._has_pointers = False
        self._gradient_column = slice(GRADIENT_COLUMN * self.row_count, (GRADIENT_COLUMN + 1) * self.row_count)
        self._held_gradients: list[torch.Tensor] | None = None  # alive while the table has their addresses
        self.numbers = NumberTable(method, [member.group for member in members], work.device)
        self.scratch: torch.Tensor | None = None  # `Scratch.allocate` provides it for each step
        self._views: dict[tuple[range, str], torch.Tensor] = {}  # those of `places` that all steps share
        self._slot_of = {key: len(RUNTIME_SLOTS) + index for index, key in enumerate(method.slots)}
        self._slot_of[GRADIENT_SQUARES] = RUNTIME_SLOTS.index("gradient_squares")
        self._scratch_of = {key: index for index, key in enumerate(method.scratch)}
        self._new_slots = [self._slot_of[key] for key in method.new_slots]
        self._matrices = MatrixState(work, members)
        self._columns: Columns = {}  # this step's tensors, if there is matrix state among them
        self.scratch_bytes = (self.tables.scratch_size + self._matrices.size) * self.dtype.itemsize
        self.stacks: list[Stacks] = []  # for each stage whose torch code runs here, and not on a rank that gathers
        self._known: Values = {}  # this step's Shared state and totals

    @abstractmethod
    def bind_launches(self, index: int) -> list[Call]:
        """The calls that launch the kernels of one stage."""

    @abstractmethod
    def send_numbers(self) -> None:
        """Bring the table of numbers, and the tensors that belong in it, to where the kernels read them."""

    def start(self, columns: Columns, gradient_pointers: "array[int]") -> None:
        if self._matrices.columns:
            self._columns = columns
        if not self._has_pointers:
            self._write_pointers(columns)
        if self._chunks:
            self._chunks.copy_counts(columns)
        if gradient_pointers:
            self._held_gradients = columns[GRADIENT_COLUMN]
            by_row = self._chunks.gradient_pointers(gradient_pointers) if self._chunks else gradient_pointers
            self.pointers[self._gradient_column] = by_row

    def _write_pointers(self, columns: Columns) -> None:
        """Later steps' gradients need no check of their device, since they are compared with the first step's."""
        for column in columns.keys() - self._matrices.columns:
            for tensor in (tensor for tensor in columns[column] if tensor.device != self.work.device):
                raise RuntimeError(
                    f"{self.work.rule.name}: a tensor on {tensor.device} cannot go to a kernel on {self.work.device}"
                )
            whole = array("q", map(torch.Tensor.data_ptr, columns[column]))
            by_row = self._chunks.pointers(columns, column) if self._chunks else whole
            self.pointers[column * self.row_count : (column + 1) * self.row_count] = by_row
        self._has_pointers = True

    def bind_stage(self, index: int, totals: Values) -> list[Call]:
        method = self.work.method
        calls: list[Call] = []
        if index == 0:
            self.stacks = []
            calls += [self._load_matrices] * bool(self._matrices.size)
        if index and method.stages[index - 1].totals:
            calls.append(partial(self.write_numbers, totals))
        if index == method.first_storing(self.variant):
            calls.append(self.inputs.before_storing)
        calls += self.bind_launches(index)
        if index == len(method.stages) - 1 and self._matrices.columns:
            calls.append(self._store_matrices)
        return calls

    def write_numbers(self, totals: Values | None = None) -> None:
        inputs, factor = self.inputs, self.inputs.gradient_factor
        self._known = inputs.shared | (totals or {})
        factor = -factor if self.members[0].options.maximize else factor
        self.numbers.fill(inputs.answers.columns | self._known, factor, 0.0 if inputs.skip is None else inputs.skip)
        self.send_numbers()

    def lay_out(self, scratch: torch.Tensor) -> None:
        """Take the view of the scratch that all steps will have."""
        self.scratch, self._views = scratch.view(self.dtype), {}
        self._matrices.lay_out(self.scratch[self.tables.scratch_size :])

    def _load_matrices(self) -> None:
        self._matrices.load(self._columns)

    def _store_matrices(self) -> None:
        self._matrices.store(
            self._columns | ({STEP_COLUMN: self._chunks.counts(self._columns)} if self._chunks else {})
        )

    def bind_torch_code(self, code: TorchCode) -> list[Call]:
        self.stacks.append(Stacks(self.work, code))
        return [partial(self.stacks[-1].run, self)]

    def finish(self) -> None:
        self.scratch, self._columns, self._held_gradients, self._known = None, {}, None, {}
        self._matrices.held = []
        while self._new_slots and self._has_pointers:  # state that this step created is not new in the next
            self.slots[:, self._new_slots.pop()].zero_()

    def slot_column(self, key: str) -> torch.Tensor:
        """A view of one number for each member."""
        return self.slots[:, self._slot_of[key]]

    def run_at(self, row: int) -> Member:
        return self.runs[bisect_right(self.first_rows, row) - 1]

    def places(self, rows: range, key: str) -> torch.Tensor:
        """A view of a matrix state, or of the place where stages leave a value, for some rows of one shape."""
        if key in self._slot_of:
            return self.slots[rows.start : rows.stop, self._slot_of[key]]
        if (rows, key) not in self._views:
            with outside_inference_mode():
                self._views[rows, key] = self._view(rows, key)
        return self._views[rows, key]

    def _view(self, rows: range, key: str) -> torch.Tensor:
        index = bisect_right(self.first_rows, rows.start) - 1
        if name := state_name(key):
            return self._matrices.stack(name, index, rows.start - self.first_rows[index], len(rows))
        run, entry = self.runs[index], self.work.method.scratch[key]
        shape = shapes.domain_shape(shapes.viewed(run.local_shape, run.rule.matrix_view), entry.domain)
        start, following = (self.tables.scratch_offset(row, self._scratch_of[key]) for row in (rows[0], rows[:2][-1]))
        scratch = self.scratch if self.scratch is not None else self.slots.new_empty(0, dtype=self.dtype)
        flat, size = scratch[start:].view(run.dtype_of(entry.width)), math.prod(shape)
        stack = flat.as_strided((len(rows), size), ((following - start) * scratch.itemsize // flat.itemsize or size, 1))
        if self.work.follows_memory(run):
            return stack.view(len(rows), *shape[:-2], shape[-1], shape[-2]).mT
        return stack.view(len(rows), *shape)

    def _place(self, position: int, key: str) -> torch.Tensor:
        """That of the run's first chunk. It is the only one where ranks exchange anything but `GRADIENT_SQUARES`."""
        return self.places(range(self.first_rows[position], self.first_rows[position] + 1), key)[0]

    def _squares(self, position: int) -> torch.Tensor:
        return self.slot_column(GRADIENT_SQUARES)[self.first_rows[position] : self.first_rows[position + 1]]

    def hold(self, place: torch.Tensor, value: torch.Tensor) -> None:
        """Keep a matrix state's new value until the last stage. It must be no view of scratch or state."""
        self._matrices.held.append((place, value))

    def common(self, run: Member, key: str) -> Any:
        """A fact or a number, which no stage has left in a place."""
        found = ChainMap(run.facts, self._known, self.inputs.answers.columns)[key]
        return found[run.group] if type(found) is list else found

    def read(self, position: int, key: str) -> Any:
        if key == GRADIENT_SQUARES:
            return self._squares(position).sum()
        is_common = key in self.work.method.numbers or key in self.work.method.facts
        return self.common(self.runs[position], key) if is_common else self._place(position, key)

    def write(self, items: list[tuple[int, str, Any]]) -> None:
        for position, key, value in items:
            if state_name(key):
                self.hold(self._place(position, key), value.clone())
            elif key == GRADIENT_SQUARES:
                self._squares(position).zero_()
        if not (items := [item for item in items if not state_name(item[1])]):
            return
        places = [self._place(position, key) for position, key, _ in items]
        values = [v if isinstance(v, torch.Tensor) else as_float64(v, self.work.device) for _, _, v in items]
        torch_private.copy_all(places, values)

    @cached_property
    def _rows_of_groups(self) -> dict[int | None, list[slice]]:
        found: dict[int | None, list[slice]] = {None: [slice(None)]}
        for group, (first, *others) in groupby(range(len(self.runs)), lambda index: self.runs[index].group):
            found.setdefault(group, []).append(slice(self.first_rows[first], self.first_rows[first + len(others) + 1]))
        return found

    def total(self, key: str, group: int | None = None) -> torch.Tensor | float:
        if key in self._slot_of:
            first, *others = [self.slots[rows, self._slot_of[key]].sum() for rows in self._rows_of_groups[group]]
            return sum(others, first)
        return sum((self.common(run, key) * run.count for run in self.runs if group in (None, run.group)), 0.0)
