"""Applies a rule's eager function to a bucket: loads, the function, then stores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from optdsl.runtime import shapes, storage
from optdsl.runtime.description import IsNew
from optdsl.runtime.eager import batches, formats, ops
from optdsl.runtime.eager.frame import Frame
from optdsl.runtime.members import Member
from optdsl.runtime.runner import GRADIENT_COLUMN, GRADIENT_SQUARES, STEP_COLUMN, Inputs, Runner, Work, as_float64
from optdsl.runtime.storage import Stored
from optdsl.runtime.torch_code import run_torch_code


@dataclass(slots=True)
class _Update:
    """One member's step, or a piece of it, under way."""

    member: Member
    tensors: dict[int, torch.Tensor]  # by column
    frame: Frame
    stages: Iterator[None]
    start: int  # of the piece


class EagerRunner(Runner):
    backend = "eager"

    def __init__(self, work: Work, members: list[Member]) -> None:
        super().__init__(work, members)
        self._dtype = storage.arithmetic_dtype(members[0].dtype)
        self._is_new = {key: source.state for key, source in work.method.slots.items() if isinstance(source, IsNew)}
        self._host_slots = set(work.method.slots if work.device.type == "cpu" and work.method.stages[1:] else ())
        written = work.method.stored(work.variant)
        self._written = [stored for stored in members[0].stored if stored.name in written]
        is_elementwise = len(work.method.stages) == 1 and not (work.in_rows or work.rule.matrix_view)
        self._can_cut = is_elementwise and work.device.type == "cpu"
        # Joining needs the counts on the host, and neither a scalar nor a random number of each member's own.
        is_uniform = all(stored.domain and stored.format.rounding != "stochastic" for stored in members[0].stored)
        self._can_join = is_elementwise and is_uniform and members[0].scalar_device.type == "cpu"
        self._can_join &= len(members) > 1 and not any(member.shares_memory for member in members)
        self._updates: list[_Update] = []
        self._squares: list[torch.Tensor] = []

    def start(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def finish(self) -> None:
        del self._inputs
        self._updates, self._squares = [], []

    def _tensors(self, position: int) -> dict[int, torch.Tensor]:
        tensors = {column: items[position] for column, items in self._inputs.columns.items()}
        if self.members[position].dtype.is_complex:
            return {c: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for c, t in tensors.items()}
        return tensors

    def measure_gradients(self) -> None:
        gradients = (self._tensors(position)[GRADIENT_COLUMN] for position in range(len(self.members)))
        self._squares = [ops.sum(gradient.to(self._dtype).square(), None) for gradient in gradients]

    def run_alone(self) -> None:
        packs: dict[tuple[Any, ...], batches.Pack] = {}
        for position, member in enumerate(self.members):
            tensors = self._tensors(position)
            count = tensors[0].numel()
            if self._can_join and count < batches.BATCH // 4 and batches.can_flatten(tensors):
                key = batches.Pack.key(member, tensors)
                packs.setdefault(key, batches.Pack(member)).add(tensors)
                if packs[key].elements >= batches.BATCH:
                    self._run_pack(packs.pop(key))
            elif (
                self._can_cut
                and count > batches.BATCH
                and member.first_element is not None
                and batches.can_flatten(tensors)
            ):
                for start, piece in batches.pieces(tensors):
                    update = self._run_elements(member, piece, start)
                self._store_scalars(update)
            else:
                self._store_scalars(self._run_elements(member, tensors, 0))
        for pack in packs.values():
            self._run_pack(pack)

    def _run_elements(self, member: Member, tensors: batches.Tensors, start: int) -> _Update:
        update = self._begin(member, tensors, start)
        values = update.frame.values
        for stage in self.work.method.stages:
            next(update.stages)
            for key in self._host_slots & values.keys():  # the scalar program is far quicker on floats
                values[key] = self._here(values[key])
            if (code := stage.torch_code) and code.when(member.variant):
                values.update(run_torch_code(self.work.method, code, member, values.__getitem__))
        self._store_elements(update)
        return update

    def _run_pack(self, pack: batches.Pack) -> None:
        joined = pack.join()
        self._store_scalars(self._run_elements(pack.member, joined, 0))
        columns = [stored.column + extra for stored in self._written for extra in range(1 + bool(stored.extra_key))]
        pack.scatter(joined, columns)

    def run_stage(self, index: int) -> None:
        if index == 0:
            self._updates = [self._begin(member, self._tensors(i), 0) for i, member in enumerate(self.members)]
        totals = {key: self._here(value) for key, value in self._inputs.totals.items()}
        for update in self._updates:
            update.frame.values.update(totals)
            next(update.stages)
            if index == len(self.work.method.stages) - 1:
                self._store_elements(update)
                self._store_scalars(update)

    def _here(self, value: Any) -> Any:
        """A scalar that can meet this device's tensors."""
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu or self.members[0].scalar_device.type == "cpu":
            return value.item()
        return value.to(self.work.device, torch.float64)

    def _begin(self, member: Member, tensors: dict[int, torch.Tensor], start: int) -> _Update:
        values = self._inputs.values | member.facts
        if self._inputs.has_tensors:
            values = {key: self._here(value) for key, value in values.items()}
        for key, name in self._is_new.items():
            values[key] = name in member.new
        frame = Frame(values, shapes.viewed(tensors[0].shape, member.rule.matrix_view), self._dtype, member.device)
        frame.step = self._here(tensors[STEP_COLUMN]) + (self.work.method.name == "step")
        frame.parameter = self._load(member.stored[0], tensors, frame)
        for stored in member.stored[1:]:
            frame.state[stored.name] = self._load(stored, tensors, frame)
        if GRADIENT_COLUMN in tensors:
            gradient, factor = _shaped(tensors[GRADIENT_COLUMN], frame), self._here(self._inputs.gradient_factor)
            frame.gradient = gradient if isinstance(factor, float) and factor == 1 else gradient * factor
        return _Update(member, tensors, frame, self.work.method.update(member.variant, frame), start)

    def _load(self, stored: Stored, tensors: dict[int, torch.Tensor], frame: Frame) -> Any:
        data = tensors[stored.column]
        if stored.domain != "elements":
            return data if stored.domain else self._here(data.clone())
        if stored.extra_key:
            data = formats.load(stored.format, data, tensors[stored.column + 1], self._dtype)
        return _shaped(data, frame)

    def _store_elements(self, update: _Update) -> None:
        frame, tensors = update.frame, update.tensors
        results = [(s, frame.new[s.name] if s.key else frame.new_parameter) for s in self._written if s.domain]
        # A result may be another tensor's old value, as in `previous = p`.
        inputs = {id(tensor) for tensor in tensors.values()}
        results = [
            (s, value.clone() if id(value) in inputs or value._base is not None else value) for s, value in results
        ]
        for stored, value in results:
            data, random = tensors[stored.column], None
            if stored.format.rounding == "stochastic":
                random = formats.noise(self._indices(update), update.member.identity, frame.step, stored.column)
            extra = tensors[stored.column + 1] if stored.extra_key else None
            formats.store(
                stored.format, value if value.shape == data.shape else value.reshape(data.shape), data, extra, random
            )

    def _indices(self, update: _Update) -> torch.Tensor:
        """Each element's index in the whole parameter."""
        member, like = update.member, update.tensors[0]
        if member.sharding and member.first_element is None:
            return member.sharding.part_of(torch.arange(math.prod(member.shape), device=like.device).view(member.shape))
        first = (member.first_element or 0) + update.start
        return torch.arange(first, first + like.numel(), device=like.device).view(like.shape)

    def _store_scalars(self, update: _Update) -> None:
        for stored in self._written:
            if stored.domain is None:
                update.tensors[stored.column].fill_(update.frame.new[stored.name])
        if self.work.method.name == "step":
            update.tensors[STEP_COLUMN].fill_(update.frame.step)

    def read(self, position: int, key: str) -> torch.Tensor | float:
        return self._squares[position] if key == GRADIENT_SQUARES else self._updates[position].frame.values[key]

    def write(self, items: list[tuple[int, str, torch.Tensor]]) -> None:
        for position, key, value in items:
            if key == GRADIENT_SQUARES:
                self._squares[position] = value
            else:
                is_wide = isinstance(value, torch.Tensor) and value.ndim and value.is_floating_point()
                self._updates[position].frame.values[key] = value.to(self._dtype) if is_wide else value

    def total(self, key: str) -> torch.Tensor:
        device = self.members[0].scalar_device
        terms = (self.read(position, key) for position in range(len(self.members)))
        return torch.stack([as_float64(term, device) for term in terms]).sum()


def _shaped(tensor: torch.Tensor, frame: Frame) -> torch.Tensor:
    tensor = tensor if tensor.dtype is frame.dtype else tensor.to(frame.dtype)
    return tensor if tensor.shape == frame.shape else tensor.reshape(frame.shape)
