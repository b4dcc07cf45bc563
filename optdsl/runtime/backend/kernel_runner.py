"""The part of running a bucket that is the same for every kind of kernel: its pointers, slots and scratch."""

import math
from abc import abstractmethod
from array import array
from typing import Any

import torch

from optdsl.interface import GRADIENT_COLUMN, RUNTIME_NUMBERS, RUNTIME_SLOTS
from optdsl.runtime.backend.runner import GRADIENT_SQUARES, Inputs, Runner, Work
from optdsl.runtime.backend.tables import NumberTable, Tiler, build_tables
from optdsl.runtime.params import shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import IsNew, Values


class KernelRunner(Runner):
    """A runner whose kernels reach all of a bucket's tensors through tables. C and Triton each extend it."""

    slots: torch.Tensor  # float64, a row for each member, on the device; the subclass makes it from the tables

    def __init__(self, work: Work, members: list[Member], tiler: Tiler) -> None:
        super().__init__(work, members)
        method = work.method
        self.tables = build_tables(work, members, tiler)
        self.dtype = storage.arithmetic_dtype(members[0].dtype)
        self.pointers = array("q")  # a column after another; whoever moves a parameter or state makes a new runner
        self.numbers = NumberTable(method, [member.group for member in members], work.device)
        self.scratch: torch.Tensor | None = None
        self._slot_of = {key: len(RUNTIME_SLOTS) + index for index, key in enumerate(method.slots)}
        self._slot_of[GRADIENT_SQUARES] = RUNTIME_SLOTS.index("gradient_squares")
        self._scratch_of = {key: index for index, key in enumerate(method.scratch)}
        self._new_slots = [self._slot_of[key] for key, source in method.slots.items() if isinstance(source, IsNew)]
        self._known: Values = {}  # this step's Shared state and totals

    @abstractmethod
    def launch(self, index: int, has_new_numbers: bool) -> None:
        """Run the kernels of one stage."""

    def start(self, inputs: Inputs) -> None:
        super().start(inputs)
        count = len(self.members)
        for column in () if self.pointers else range(self.work.rule.column_count):
            tensors = inputs.columns.get(column)
            self.pointers.extend(map(torch.Tensor.data_ptr, tensors) if tensors else [0] * count)
        # The optimizer keeps the rest alive, and letting go is cheapest while the objects are in the CPU's caches.
        inputs.columns = {GRADIENT_COLUMN: inputs.columns.get(GRADIENT_COLUMN, [])}
        if inputs.gradient_pointers:
            self.pointers[GRADIENT_COLUMN * count : (GRADIENT_COLUMN + 1) * count] = inputs.gradient_pointers
        if self.tables.scratch_size:
            self.scratch = torch.empty(self.tables.scratch_size, dtype=self.dtype, device=self.work.device)

    def run_stage(self, index: int, totals: Values) -> None:
        inputs, method = self.inputs, self.work.method
        if has_new_numbers := index == 0 or bool(method.stages[index - 1].totals):
            self._known = inputs.shared | totals
            own = {"gradient_factor": inputs.gradient_factor, "skip": 0.0 if inputs.skip is None else inputs.skip}
            by_key = inputs.answers.columns | self._known
            self.numbers.fill([*map(own.get, RUNTIME_NUMBERS), *(by_key.get(key, math.nan) for key in method.numbers)])
        if index == len(method.stages) - 1:
            inputs.before_storing()
        self.launch(index, has_new_numbers)

    def finish(self) -> None:
        super().finish()
        self.scratch, self._known = None, {}
        for slot in self._new_slots:  # state that this step created is not new in the next
            self.slots[:, slot].zero_()
        self._new_slots = []

    def slot_column(self, key: str) -> torch.Tensor:
        """A view of one number for each member."""
        return self.slots[:, self._slot_of[key]]

    def _place(self, position: int, key: str) -> torch.Tensor:
        """A view of the slot or the scratch in which a member's stages leave a value for each other."""
        if key in self._slot_of:
            return self.slots[position, self._slot_of[key]]
        view = shapes.viewed(self.members[position].local_shape, self.work.rule.matrix_view)
        shape = shapes.domain_shape(view, self.work.method.scratch[key].domain)
        start = self.tables.scratch_offset(position, self._scratch_of[key])
        scratch = self.scratch if self.scratch is not None else self.slots.new_empty(0, dtype=self.dtype)
        return scratch[start : start + math.prod(shape)].view(shape)

    def read(self, position: int, key: str) -> Any:
        member = self.members[position]
        for known in (member.facts, self._known):
            if key in known:
                return known[key]
        column = self.inputs.answers.columns.get(key)
        return self._place(position, key) if column is None else column[member.group]

    def write(self, items: list[tuple[int, str, Any]]) -> None:
        places = [self._place(position, key) for position, key, _ in items]
        values = [v if isinstance(v, torch.Tensor) else torch.tensor(v, dtype=torch.float64) for _, _, v in items]
        torch._foreach_copy_(places, values)

    def total(self, key: str) -> torch.Tensor | float:
        if key in self._slot_of:
            return self.slot_column(key).sum()
        return sum((self.read(position, key) for position in range(len(self.members))), 0.0)
