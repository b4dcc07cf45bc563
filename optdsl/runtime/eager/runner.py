"""Applies a rule's eager function to a bucket: loads, the function, then stores."""

from array import array
from functools import cached_property, partial
from typing import Any

import torch

from optdsl.interface import GRADIENT_COLUMN, PARAMETER_COLUMN, STEP_COLUMN
from optdsl.runtime import torch_private
from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.backend.runner import GRADIENT_SQUARES, Backend, Call, Columns, Inputs, Runner, Work, as_float64
from optdsl.runtime.backend.stages import run_stages
from optdsl.runtime.backend.torch_code import without_autocast
from optdsl.runtime.eager import batches, ops
from optdsl.runtime.eager.batches import Tensors
from optdsl.runtime.eager.chunked import make_update
from optdsl.runtime.eager.update import Update
from optdsl.runtime.params import draws, formats, host_memory, runs, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule.description import TorchCode, Values, of_group


class EagerRunner(Runner):
    """Updates a bucket with plain torch operations, on any device and in any layout."""

    def __init__(self, work: Work, members: list[Member], inputs: Inputs) -> None:
        super().__init__(work, members, inputs)
        self._dtype = storage.arithmetic_dtype(members[0].dtype)
        written = work.method.stored(*self.variants)
        self._written = [stored for stored in members[0].stored if stored.name in written]
        is_elementwise = len(work.method.stages) == 1 and not (work.in_rows or work.rule.matrix_view)
        is_elementwise &= members[0].chunking is None
        self._can_cut = is_elementwise and work.device.type == "cpu"
        # Joining needs the counts on the host, and neither a scalar nor a random number of each member's own.
        is_uniform = all(stored.domain and not stored.format.is_random for stored in members[0].stored)
        is_uniform &= work.method.identity_slot is None
        self._can_join = is_elementwise and is_uniform and members[0].scalar_device.type == "cpu"
        self._can_join &= len(members) > 1 and not any(member.shares_memory for member in members)
        self._columns: Columns = {}
        self._factor: Any = 1.0
        self._updates: list[Update] = []
        self._parts: list[Update] = []  # one for each of `runs`
        self._squares: list[torch.Tensor] = []
        self._group_values: dict[int, Values] = {}

    @cached_property
    def runs(self) -> list[Member]:  # type: ignore[override]
        return [run for member in self.members for run in runs.runs_of(member)]

    def start(self, columns: Columns, gradient_pointers: "array[int]") -> None:
        self._columns = columns

    def write_numbers(self) -> None:
        factor = self._here(self.inputs.gradient_factor)
        self._factor = -factor if self.members[0].options.maximize else factor

    def finish(self) -> None:
        self._columns, self._updates, self._parts, self._squares, self._group_values = {}, [], [], [], {}

    def _tensors(self, position: int) -> Tensors:
        return _as_seen(self.members[position], {column: items[position] for column, items in self._columns.items()})

    def measure_gradients(self) -> None:
        gradients = (self._tensors(position)[GRADIENT_COLUMN] for position in range(len(self.members)))
        self._squares = [ops.sum(gradient.to(self._dtype).square(), None) for gradient in gradients]

    def bind_stage(self, index: int, totals: Values) -> list[Call]:
        return [partial(self._run_stage, index, totals)]

    def _run_stage(self, index: int, totals: Values) -> None:
        if index == 0:
            self._updates = [self._load(member, self._tensors(i), 0) for i, member in enumerate(self.members)]
            self._parts = [part for update in self._updates for part in update.parts]
        totals = {key: self._here(value) for key, value in totals.items()}
        for position, update in enumerate(self._updates):
            update.run_stage(index, totals)
            if index == len(self.work.method.stages) - 1:
                self._store_elements(update, tensors := self._tensors(position), 0)
                self._store_scalars(update, tensors)
        if index == len(self.work.method.stages) - 1:
            self._updates, self._parts = [], []

    def bind_torch_code(self, code: TorchCode) -> list[Call]:
        return [partial(self._run_torch_code, code)]

    def _run_torch_code(self, code: TorchCode) -> None:
        for update in self._updates:
            update.run_torch_code(code)

    def run_in_batches(self) -> None:
        """Finish each batch before starting the next, so that only one has temporaries at a time.

        That is for members that need nothing of other parameters or ranks.
        """
        with without_autocast(self.work.device):  # autocast refuses to join tensors of the other 16-bit type
            self._run_batches()

    def _run_batches(self) -> None:
        counts, members = self._columns[STEP_COLUMN], self.members
        for positions in self._joinable:
            alike: dict[tuple[float, frozenset[str]] | None, list[int]] = {}
            for each in positions:
                alike.setdefault((counts[each].item(), members[each].new) if positions[1:] else None, []).append(each)
            for first, *others in alike.values():
                if others:
                    pack = batches.Pack(self._columns, [first, *others])
                    self._run_member_or_pack(members[first], _as_seen(members[first], pack.tensors), may_cut=False)
                    pack.scatter([column for stored in self._written for column in stored.columns])
                else:
                    self._run_member_or_pack(members[first], self._tensors(first), self._can_cut)

    @cached_property
    def _joinable(self) -> list[list[int]]:
        """The lists of members that may be joined. They stay valid, since a change to a tensor makes a new runner."""
        alone = [[position] for position in range(len(self.members))]
        return batches.joinable(self.members, self._columns) if self._can_join else alone

    def _run_member_or_pack(self, member: Member, tensors: Tensors, may_cut: bool) -> None:
        is_large = may_cut and tensors[PARAMETER_COLUMN].numel() > batches.BATCH and member.first_element is not None
        for start, piece in batches.pieces(tensors) if is_large and batches.can_cut(tensors) else [(0, tensors)]:
            update = self._load(member, piece, start)
            run_stages(self.work.rule, self.work.method, [update])
            self._store_elements(update, piece, start)
        self._store_scalars(update, tensors)

    def _here(self, value: Any) -> Any:
        """The scalar in a form that this device's tensors can be combined with, without waiting for a device."""
        if not isinstance(value, torch.Tensor):
            return list(map(self._here, value)) if type(value) is list else value
        if value.is_cpu or self.members[0].scalar_device.type == "cpu":
            return value.item()
        return value.to(self.work.device, torch.float64)

    def _load(self, member: Member, tensors: Tensors, start: int) -> Update:
        if member.group not in self._group_values:
            given = self.inputs.answers.of_group(member.group) | of_group(self.inputs.shared, member.group)
            self._group_values[member.group] = {key: self._here(value) for key, value in given.items()}
        values = self._group_values[member.group] | member.facts
        for key, name in self.work.method.new_slots.items():
            values[key] = name in member.new
        frame = Frame.of(member, values, tensors[PARAMETER_COLUMN].shape)
        frame.step = self._here(tensors[STEP_COLUMN]) + self.work.method.counts
        frame.parameter = self._load_stored(member.stored[0], tensors, frame)
        for stored in member.stored[1:]:
            frame.state[stored.name] = self._load_stored(stored, tensors, frame)
        if slot := self.work.method.identity_slot:
            values[slot] = float(draws.identity(member.noise_index))
            frame.indices = draws.element_indices(member, frame.parameter, start)
        if GRADIENT_COLUMN in tensors:
            gradient, factor = _shaped(tensors[GRADIENT_COLUMN], frame), self._factor
            frame.gradient = gradient if isinstance(factor, float) and factor == 1 else gradient * factor
        return make_update(self.work.method, member, frame)

    def _load_stored(self, stored: Stored, tensors: Tensors, frame: Frame) -> Any:
        data = tensors[stored.column]
        if not stored.is_swept:
            return host_memory.staged(formats.load(stored.format, data, tensors.get(stored.column + 1), self._dtype))
        if stored.domain != "elements":
            return data if stored.domain or stored.shape else self._here(data.clone())
        if stored.extra_key:
            data = formats.load(stored.format, data, tensors[stored.column + 1], self._dtype, frame.shape)
        return _shaped(data, frame)

    def _store_elements(self, update: Update, tensors: Tensors, start: int) -> None:
        """Store all results but scalars. `tensors` may be a piece of the member's, which begins at element `start`."""
        frame, (member,) = update.frame, update.members
        here = (s for s in self._written if (s.domain or s.shape) and (s.is_swept or member.holds_matrices))
        results = [(s, frame.new[s.name] if s.key else frame.new_parameter) for s in here]
        # A result may be another tensor's old value, as in `previous = p`.
        inputs = {id(tensor) for tensor in tensors.values()}
        results = [(s, v.clone() if id(v) in inputs or torch_private.may_be_view(v) else v) for s, v in results]
        self.inputs.before_storing()
        for stored, value in results:
            data = tensors[stored.column]
            like = tensors[PARAMETER_COLUMN] if stored.format.is_packed else data
            random = draws.rounding_noise(member, stored, like, frame.step, start)
            extra = tensors[stored.column + 1] if stored.extra_key else None
            value = value if value.shape == like.shape else value.reshape(like.shape)
            formats.store(stored.format, value, data, extra, random)

    def _store_scalars(self, update: Update, tensors: Tensors) -> None:
        for stored in self._written:
            if not (stored.domain or stored.shape):
                tensors[stored.column].fill_(update.frame.new[stored.name])
        if self.work.method.counts:
            tensors[STEP_COLUMN].fill_(update.frame.step)

    def read(self, position: int, key: str) -> Any:
        return self._squares[position] if key == GRADIENT_SQUARES else self._parts[position].read(0, key)

    def write(self, items: list[tuple[int, str, Any]]) -> None:
        for position, key, value in items:
            if key == GRADIENT_SQUARES:
                self._squares[position] = value
            else:
                self._parts[position].write([(0, key, value)])

    def total(self, key: str, group: int | None = None) -> torch.Tensor:
        device, updates = self.members[0].scalar_device, self._updates
        shares = [update.total(key) for update in updates if group in (None, update.members[0].group)]
        terms = self._squares if key == GRADIENT_SQUARES else shares
        return torch.stack([as_float64(term, device) for term in terms]).sum()


EAGER = Backend("eager", EagerRunner)


def _as_seen(member: Member, tensors: Tensors) -> Tensors:
    """Views of a member's tensors as the rule sees them: real, and transposed if the member is."""
    if member.is_transposed:
        of_elements = {c for each in member.stored if each.domain == "elements" for c in each.columns}
        tensors = tensors | {c: member.oriented(tensors[c]) for c in {GRADIENT_COLUMN, *of_elements} & tensors.keys()}
    if member.dtype.is_complex:
        return {c: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for c, t in tensors.items()}
    return tensors


def _shaped(tensor: torch.Tensor, frame: Frame) -> torch.Tensor:
    tensor = tensor if tensor.dtype is frame.dtype else tensor.to(frame.dtype)
    return tensor if tensor.shape == frame.shape else tensor.reshape(frame.shape)
