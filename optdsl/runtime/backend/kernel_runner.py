"""The part of running a bucket that is the same for every kind of kernel: its pointers, slots and scratch."""

import math
from abc import abstractmethod
from array import array
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch

from optdsl.interface import GRADIENT_COLUMN, RUNTIME_SLOTS
from optdsl.runtime import torch_private
from optdsl.runtime.backend.chunk_rows import ChunkRows
from optdsl.runtime.backend.matrix_state import MatrixState, Stack, overlaps
from optdsl.runtime.backend.runner import GRADIENT_SQUARES, Call, Columns, Inputs, Runner, Work, as_float64
from optdsl.runtime.backend.tables import NumberTable, Tiler, build_tables
from optdsl.runtime.backend.torch_code import run_on_stack
from optdsl.runtime.params import shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import TorchCode, Values, active, state_key, state_name


class KernelRunner(Runner):
    """A runner whose kernels reach all of a bucket's tensors through tables. C and Triton each extend it."""

    slots: torch.Tensor  # float64, a row for each member, on the device; the subclass makes it from the tables

    def __init__(self, work: Work, members: list[Member], inputs: Inputs, tiler: Tiler) -> None:
        super().__init__(work, members, inputs)
        method = work.method
        by_member = [member.runs() for member in members]
        self.runs = [run for runs in by_member for run in runs]  # without chunks, the members
        self._sources = [(position, index) for position, runs in enumerate(by_member) for index in range(len(runs))]
        self._first_rows = list(accumulate((run.count for run in self.runs), initial=0))
        self.row_count = self._first_rows[-1]
        self._chunks = ChunkRows(members) if members[0].chunking else None
        self.tables = build_tables(work, self.runs, tiler)
        self.dtype = storage.arithmetic_dtype(members[0].dtype)
        # One column after another. Only that of the gradients changes, since any other move makes a new runner.
        self.pointers = array("q", [0]) * (self.row_count * work.rule.column_count)
        self._has_pointers = False
        self._gradient_column = slice(GRADIENT_COLUMN * self.row_count, (GRADIENT_COLUMN + 1) * self.row_count)
        self._held_gradients: list[torch.Tensor] | None = None  # alive while the table has their addresses
        self.numbers = NumberTable(method, [member.group for member in members], work.device)
        self.scratch: torch.Tensor | None = None  # `Scratch.take` provides it for each step
        self._slot_of = {key: len(RUNTIME_SLOTS) + index for index, key in enumerate(method.slots)}
        self._slot_of[GRADIENT_SQUARES] = RUNTIME_SLOTS.index("gradient_squares")
        self._scratch_of = {key: index for index, key in enumerate(method.scratch)}
        self._new_slots = [self._slot_of[key] for key in method.new_slots]
        self._matrices: MatrixState | None = None
        self._known: Values = {}  # this step's Shared state and totals

    @abstractmethod
    def bind_launches(self, index: int) -> list[Call]:
        """The calls that launch the kernels of one stage."""

    @abstractmethod
    def send_numbers(self) -> None:
        """Bring the table of numbers, and the tensors that belong in it, to where the kernels read them."""

    def start(self, columns: Columns, gradient_pointers: "array[int]") -> None:
        if self.work.rule.matrix_states:
            self._matrices = MatrixState(self.members, columns)
        if not self._has_pointers:
            self._write_pointers(columns)
        if self._chunks:
            self._chunks.copy_counts(columns)
        if gradient_pointers:
            self._held_gradients = columns[GRADIENT_COLUMN]
            by_row = self._chunks.pointers(columns, GRADIENT_COLUMN) if self._chunks else gradient_pointers
            self.pointers[self._gradient_column] = by_row

    def _write_pointers(self, columns: Columns) -> None:
        """Later steps' gradients need no check of their device, since they are compared with the first step's."""
        for column in columns.keys() - (self._matrices.columns if self._matrices else ()):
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
        if index and method.stages[index - 1].totals:
            calls.append(partial(self.write_numbers, totals))
        if index == method.first_storing:
            calls.append(self.inputs.before_storing)
        calls += self.bind_launches(index)
        if index == len(method.stages) - 1 and self.work.rule.matrix_states:
            calls.append(self._store_matrices)
        return calls

    def write_numbers(self, totals: Values | None = None) -> None:
        inputs, factor = self.inputs, self.inputs.gradient_factor
        self._known = inputs.shared | (totals or {})
        factor = -factor if self.members[0].options.maximize else factor
        self.numbers.fill(inputs.answers.columns | self._known, factor, 0.0 if inputs.skip is None else inputs.skip)
        self.send_numbers()

    def _store_matrices(self) -> None:
        assert self._matrices
        self._matrices.store()

    def run_torch_code(self, code: TorchCode) -> None:
        """Neighbours of one shape go through it together, as views of the scratch."""
        method, reads = self.work.method, active(code.reads, self.variant)
        own = [key for key in reads if key in self._scratch_of or (key in self._slot_of and key not in method.facts)]
        answers = [self.inputs.answers.columns[key] for key in reads if key in self.inputs.answers.columns]
        given = {
            group: [id(each[group]) if isinstance(each[group], torch.Tensor) else each[group] for each in answers]
            for group in {run.group for run in self.runs}
        }

        def likeness(position: int) -> tuple[Any, ...]:
            return self.runs[position].shape, given[self.runs[position].group]

        for _, alike in groupby(range(len(self.runs)), key=likeness):
            positions = list(alike)
            first, runs = positions[0], [self.runs[position] for position in positions]
            starts = list(accumulate((run.count for run in runs), initial=0))
            common = {key: self._read(first, key) for key in reads if key not in own}
            stacked: Values = {key: self._places(first, starts[-1], key) for key in own}
            stacked |= {state_key(name): self._load(positions, name) for name in active(code.loads, self.variant)}
            for places, results in run_on_stack(method, code, runs, common, stacked):
                for key, value in results.items():
                    if self._matrices and (name := state_name(key)):
                        for index, _, part in overlaps(starts, places):
                            self._matrices.hold(self._sources[first + index][0], name, value[part])
                    else:
                        self._places(first, starts[-1], key)[places].copy_(value)

    def _load(self, runs: list[int], name: str) -> Stack:
        assert self._matrices
        sources = map(self._sources.__getitem__, runs)
        return Stack([self._matrices.load(position, name)[index] for position, index in sources])

    def finish(self) -> None:
        self.scratch, self._matrices, self._held_gradients, self._known = None, None, None, {}
        while self._new_slots and self._has_pointers:  # state that this step created is not new in the next
            self.slots[:, self._new_slots.pop()].zero_()

    def slot_column(self, key: str) -> torch.Tensor:
        """A view of one number for each member."""
        return self.slots[:, self._slot_of[key]]

    def _places(self, first: int, count: int, key: str) -> torch.Tensor:
        """A view of the slots or the scratch in which stages leave a value, for `count` rows from run `first` on."""
        row = self._first_rows[first]
        if key in self._slot_of:
            return self.slots[row : row + count, self._slot_of[key]]
        view = shapes.viewed(self.runs[first].local_shape, self.work.rule.matrix_view)
        shape = shapes.domain_shape(view, self.work.method.scratch[key].domain)
        start, following = (self.tables.scratch_offset(i, self._scratch_of[key]) for i in (row, row + (count > 1)))
        scratch = self.scratch if self.scratch is not None else self.slots.new_empty(0, dtype=self.dtype)
        size = math.prod(shape)
        return scratch[start:].as_strided((count, size), (following - start or size, 1)).view(count, *shape)

    def _squares_of_chunks(self, position: int) -> torch.Tensor:
        """The only value that ranks exchange for a member with chunks."""
        assert self._chunks
        return self.slot_column(GRADIENT_SQUARES)[self._chunks.rows[position]]

    def read(self, position: int, key: str) -> Any:
        if self._matrices and (name := state_name(key)):
            return self._matrices.load(position, name)[0][0]
        return self._squares_of_chunks(position).sum() if self._chunks else self._read(position, key)

    def _read(self, position: int, key: str) -> Any:
        member = self.runs[position]
        for known in (member.facts, self._known):
            if key in known:
                return known[key]
        column = self.inputs.answers.columns.get(key)
        return self._places(position, 1, key)[0] if column is None else column[member.group]

    def write(self, items: list[tuple[int, str, Any]]) -> None:
        if self._matrices:
            for position, key, value in items:
                if name := state_name(key):
                    self._matrices.hold(position, name, value)
            if not (items := [item for item in items if not state_name(item[1])]):
                return
        if self._chunks:
            places = [self._squares_of_chunks(position).zero_()[0] for position, _, _ in items]
        else:
            places = [self._places(position, 1, key)[0] for position, key, _ in items]
        values = [v if isinstance(v, torch.Tensor) else as_float64(v, self.work.device) for _, _, v in items]
        torch_private.copy_all(places, values)

    def total(self, key: str) -> torch.Tensor | float:
        if key in self._slot_of:
            return self.slot_column(key).sum()
        return sum((self._read(position, key) * run.count for position, run in enumerate(self.runs)), 0.0)
