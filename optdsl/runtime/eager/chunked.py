"""Runs a rule's eager function for a parameter that has chunks: once for each run of them, under `torch.vmap`."""

from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.backend.runner import as_float64
from optdsl.runtime.backend.torch_code import run_on_stack
from optdsl.runtime.eager.update import Update
from optdsl.runtime.params import draws, dtensor, shapes
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule.description import Method, TorchCode, Values, active, state_key, state_name

_INDICES = "element indices"  # among a run's tensors


class _RunUpdate:
    """The update of one run of chunks, whose tensors have a first axis over them.

    `torch.vmap` cannot pause at the end of a stage. So what a stage hands over is computed from the start again, as
    the kernels do, and only the results of torch code and the totals are kept.
    """

    def __init__(self, method: Method, run: Member, whole: Frame, tensors: Values) -> None:
        """`tensors` has the parameter, the gradient and the state, under the rule's names."""
        self._method, self._run, self._whole, self._tensors = method, run, whole, tensors
        self.common = whole.values | run.facts  # the values that all its chunks have alike
        self.stacked: Values = {
            state_key(name): tensors.pop(name) for name in run.rule.matrix_states if name in tensors
        }
        if method.identity_slot:
            origins = tensors[_INDICES].flatten(1)[:, :1].sum(1)
            self.stacked[method.identity_slot] = draws.identity(run.noise_index, origins).double()
        self.matrices: Values = {}  # new values of matrix state

    def compute(self, index: int, keys: list[str], stores: list[str]) -> Values:
        """Find the values that stage `index` hands over under `keys`. Returns the new values of `stores`."""
        rule, whole = self._run.rule, self._whole

        def run(tensors: Values, known: Values) -> tuple[Values, Values]:
            parameter, state = tensors[rule.parameter], {n: tensors[n] for n in rule.own_states if n in tensors}
            frame = Frame(self.common | known, tuple(parameter.shape), whole.dtype, whole.device, parameter)
            frame.gradient, frame.step, frame.state = tensors.get(rule.gradient), whole.step, state
            frame.indices = tensors.get(_INDICES)
            stages = self._method.update(self._run.variant, frame)
            for _ in range(index + 1):
                next(stages)
            own = {key: frame.values[key] for key in keys if key not in self._method.numbers}
            self.common |= {key: value for key, value in own.items() if not isinstance(value, Tensor)}
            new = frame.new | {rule.parameter: frame.new_parameter}
            new = {n: new[n] if isinstance(new[n], Tensor) else as_float64(new[n], parameter.device) for n in stores}
            return {key: value for key, value in own.items() if isinstance(value, Tensor)}, new

        handed, new = torch.vmap(run)(self._tensors, self.stacked)
        self.stacked |= handed
        return new

    def run_torch_code(self, code: TorchCode) -> None:
        reads = code.inputs(self._run.variant)
        common = {key: self.common[key] for key in reads if key not in self.stacked}
        stacked = {key: self.stacked[key] for key in reads if key in self.stacked}
        parts = [part for _, part in run_on_stack(self._method, code, [self._run], common, stacked)]
        for key in parts[0]:
            result = torch.cat([part[key] for part in parts])
            results = self.matrices if state_name(key) else self.stacked
            results[key] = result.to(self._whole.dtype) if result.ndim > 1 and result.is_floating_point() else result

    def total(self, key: str) -> Any:
        return self.stacked[key].sum() if key in self.stacked else self.common[key] * self._run.count


class ChunkedUpdate(Update):
    """An update whose frame holds the whole parameter and its state, and gets their new values whole."""

    def __init__(self, method: Method, member: Member, frame: Frame) -> None:
        super().__init__(method, [member], member.variant, frame, iter(()))
        assert member.local_chunking or member.chunking
        self._member, self._chunking = member, member.local_chunking or member.chunking
        self._runs = [run for run in member.runs() if run.count]  # a rank may hold none
        stacks = {stored.name: self._split(stored, frame.state[stored.name]) for stored in member.stored[1:]}
        stacks[member.rule.parameter] = self._split(member.stored[0], frame.parameter)
        if method.takes_gradient:
            stacks[member.rule.gradient] = self._split(member.stored[0], frame.gradient)
        if method.identity_slot:
            stacks[_INDICES] = self._split(member.stored[0], frame.indices)
        self._updates = [
            _RunUpdate(method, run, frame, {name: each[position] for name, each in stacks.items()})
            for position, run in enumerate(self._runs)
        ]

    def _split(self, stored: Stored, value: Tensor) -> list[Tensor]:
        member, chunking, rule = self._member, self._chunking, self._member.rule
        assert chunking
        if stored.domain != "elements":
            return chunking.split_state(value, member.own_shapes(stored))
        pair = (2,) * member.dtype.is_complex
        value = value.reshape(*member.local_shape, *pair) if member.local_shape else value
        if member.sharding and member.gathers_chunks:
            value = dtensor.whole(member.sharding.wrap(value.contiguous(), (*member.shape, *pair))).to(member.device)
        stacks = chunking.split(value)
        return [stack.reshape(len(stack), *shapes.viewed(stack.shape[1:], rule.matrix_view)) for stack in stacks]

    def _join(self, stored: Stored, stacks: list[Tensor]) -> Tensor:
        member, chunking = self._member, self._chunking
        assert chunking
        if stored.domain != "elements":
            flat = torch.cat([stack.reshape(-1) for stack in stacks])
            flat = flat.to(stored.format.dtype) if stored.is_swept else flat  # a store rounds a matrix as it must
            return flat.view(chunking.state_shape(member.own_shapes(stored)))
        pair = (2,) * member.dtype.is_complex
        shaped = (stack.reshape(len(stack), *run.shape, *pair) for stack, run in zip(stacks, self._runs, strict=True))
        value = chunking.join(list(shaped)).to(self.frame.dtype)
        if member.sharding and member.gathers_chunks:
            value = member.sharding.part_of(value.contiguous()).to(member.device)
        return value.reshape(self.frame.shape)

    def run_stage(self, index: int, totals: Values) -> None:
        stage, is_last = self.method.stages[index], index == len(self.method.stages) - 1
        written = self.method.stored(self.variant) if is_last else []
        stores = [stored for stored in self._member.stored if stored.name in written]
        results = []
        for run, update in zip(self._runs, self._updates, strict=True):
            update.common |= totals
            keys = [total.term for total in stage.totals if total.when(run.variant)]
            if (code := stage.torch_code) and code.when(run.variant):
                keys += active(code.reads, run.variant)
            if keys or stores:
                matrices = {s.name: update.matrices[state_key(s.name)] for s in stores if not s.is_swept}
                results.append(update.compute(index, keys, [s.name for s in stores if s.is_swept]) | matrices)
        for stored in stores:
            old = self.frame.state[stored.name] if stored.key else self.frame.parameter
            new = self._join(stored, [result[stored.name] for result in results]) if results else old
            if stored.key:
                self.frame.new[stored.name] = new
            else:
                self.frame.new_parameter = new

    def run_torch_code(self, code: TorchCode) -> None:
        for update in self._updates:
            update.run_torch_code(code)

    def total(self, key: str) -> Any:
        return sum((update.total(key) for update in self._updates), 0.0)


def make_update(method: Method, member: Member, frame: Frame) -> Update:
    return ChunkedUpdate(method, member, frame) if member.chunking else Update.of(method, member, frame)
