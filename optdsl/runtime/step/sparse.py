"""Steps with sparse gradients, for rules that take them, by showing the ordinary step dense tensors.

A gradient's rows, with those of its parameter and state, are gathered into a small stand-in. The step updates that
beside the other parameters, so clipping, scaling and the storage formats need not know, and the rows are put back.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Container
from functools import partial
from typing import Any, TypeVar

import torch

from optdsl.runtime import commit
from optdsl.runtime.params import dtensor, state, storage
from optdsl.runtime.params.describe import describe, offload
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Groups, IsNew, Method, Rule, States
from optdsl.runtime.step.bucketing import Bucketing, SparseGradientError, find_missing
from optdsl.runtime.step.stepper import AS_THEY_ARE, GradientPolicy, OpenStep, Stepper

Result = TypeVar("Result")
Gathered = list[tuple[Member, torch.Tensor, dict[str, Any]]]  # members with stand-ins, their gradients and their state


class _Rows:
    """The stand-in for one parameter. Its tensors are reused while they fit, so that the step stays prepared."""

    def __init__(self) -> None:
        self._tensors: dict[str | None, torch.Tensor] = {}  # by key in the state; None for the parameter

    @property
    def stand_in(self) -> torch.Tensor:
        return self._tensors[None]

    def gather(self, member: Member, gradient: torch.Tensor, entries: dict[str, Any]) -> tuple[torch.Tensor, States]:
        """Returns the stand-in, with its gradient, and its state. Single numbers, such as the count, are shared."""
        index, values = tuple(gradient.indices()), gradient.values()
        # A power of two, so that it seldom changes, and enough elements to be stored in the parameter's own format.
        fewest = -(-storage.FEWEST_CODED_ELEMENTS // max(math.prod(values.shape[1:]), 1))
        room = min(1 << (max(len(values), fewest) - 1).bit_length(), math.prod(member.shape[: len(index)]))
        for key, whole in _element_tensors(member, entries).items():
            rows, held = whole[index], self._tensors.get(key)
            shape = (room, *rows.shape[1:])
            if held is None or (held.shape, held.dtype, held.device) != (shape, rows.dtype, rows.device):
                with commit.outside_inference_mode():
                    self._tensors[key] = held = torch.zeros(shape, dtype=rows.dtype, device=rows.device)
            held[: len(rows)] = rows
        stand_in = self.stand_in
        stand_in.grad_dtype = None  # a gradient may have a dtype of its own
        stand_in.grad = torch.cat([values, values.new_zeros(room - len(values), *values.shape[1:])])
        return stand_in, {stand_in: {key: self._tensors.get(key, value) for key, value in entries.items()}}

    def scatter(self, member: Member, gradient: torch.Tensor, entries: dict[str, Any]) -> None:
        for key, whole in _element_tensors(member, entries).items():
            whole[tuple(gradient.indices())] = self._tensors[key][: len(gradient.values())]


def _element_tensors(member: Member, entries: dict[str, Any]) -> dict[str | None, torch.Tensor]:
    keys = (key for stored in member.stored if stored.domain for key in stored.keys.values())
    return {None: member.param, **{key: entries[key] for key in keys}}


class SparseStepper(Stepper):
    """The stepper of a rule that takes sparse gradients. Until it meets one, it costs nothing more."""

    _has_met_one = False

    def open(self, groups: Groups, states: States, policy: GradientPolicy = AS_THEY_ARE) -> OpenStep:
        step, gathered = self._with_dense_tensors(groups, states, partial(super().open, policy=policy))
        return step._replace(write_back=partial(self._scatter, gathered, states)) if gathered else step

    def preview(self, groups: Groups, states: States, expected: Container[int] = ()) -> Bucketing:
        return self._with_dense_tensors(groups, states, partial(super().preview, expected=expected))[0]

    def _is_own(self, member: Member) -> bool:
        return not (self._has_met_one and any(rows.stand_in is member.param for rows in self._rows.values()))

    def _with_dense_tensors(
        self, groups: Groups, states: States, action: Callable[[Groups, States], Result]
    ) -> tuple[Result, Gathered]:
        if not self._has_met_one:
            try:
                return action(groups, states), []
            except SparseGradientError:  # raised before anything changes
                self._rows: dict[torch.Tensor, _Rows] = {}
                self._has_met_one = True
        view = [group | {"params": list(group["params"])} for group in groups]
        stand_ins: States = {}
        gathered, made_dense = [], []
        try:
            for member, position in self._sparse_members(groups):
                param, gradient = member.param, _coalesced(member)
                entries = self._entries_for_rows(member, groups[member.group], states, gradient)
                if entries is None:
                    made_dense.append((param, param.grad))
                    param.grad = gradient.to_dense()
                else:
                    stand_in, its_state = self._rows.setdefault(param, _Rows()).gather(member, gradient, entries)
                    view[member.group]["params"][position] = stand_in
                    stand_ins.update(its_state)
                    gathered.append((member, gradient, entries))
            return action(view, _Overlay(stand_ins, states)), gathered
        finally:
            for param, sparse in made_dense:
                param.grad = sparse

    def _scatter(self, gathered: Gathered, states: States) -> None:
        for member, gradient, entries in gathered:
            commit.begin_storing()
            self._rows[member.param].scatter(member, gradient, entries)
            state.hand_over({member.param: dict(entries)}, states)

    def _sparse_members(self, groups: Groups) -> list[tuple[Member, int]]:
        """The members that have sparse gradients, each with its position in its group."""
        found, index = [], self._first_index
        for number, group in enumerate(groups):
            for position, param in enumerate(group["params"]):
                if param.grad is not None and param.grad.is_sparse and not dtensor.is_sharded(param):
                    names = group.get("param_names", ())[position : position + 1]
                    alone = [group | {"params": [param], "param_names": names}]
                    answers = self.reader.read(groups).only(number)
                    (member,) = describe(self._rule, self._method, alone, answers, index + position)
                    member.group = number
                    offload([member], self._chooser.options.offload_state)
                    found.append((member, position))
            index += len(group["params"])
        return found

    def _entries_for_rows(
        self, member: Member, group: dict[str, Any], states: States, gradient: torch.Tensor
    ) -> dict[str, Any] | None:
        """The parameter's complete state, or None if this step also changes rows that the gradient lacks."""
        missing = find_missing(member, states.get(member.param, {}))
        starts = any(source.state in member.new for source in self._method.slots.values() if type(source) is IsNew)
        if (
            starts
            or member.chunking
            or not gradient.sparse_dim()
            or any(group[name] for name in self._rule.sparse_unless or ())
        ):
            return None
        if any(stored.format.code for stored in member.stored) and not gradient.sparse_dim() == 1 < gradient.ndim:
            raise RuntimeError(
                f"{self._rule.name}: the sparse gradient of {member} is not made of whole rows, "
                "which 8-bit and 4-bit state need; use a float state_dtype for it"
            )
        return state.make_missing(missing, states).get(member.param) or states[member.param]


class _Overlay(ChainMap[Any, dict[str, Any]]):
    """The stand-ins' state in front of the optimizer's. A parameter's first entries go to the optimizer."""

    def setdefault(self, param: Any, default: Any = None) -> Any:
        return self.maps[0][param] if param in self.maps[0] else self.maps[-1].setdefault(param, default)


def _coalesced(member: Member) -> torch.Tensor:
    gradient = member.param.grad
    if gradient is None or gradient.shape != member.shape or gradient.device != member.device:
        raise RuntimeError(f"{member.rule.name}: the sparse gradient of {member} has another shape or device")
    return gradient.coalesce()


def make_stepper(rule: Rule, method: Method, *arguments: Any, **keywords: Any) -> Stepper:
    takes_sparse = method.counts and rule.sparse_unless is not None
    return (SparseStepper if takes_sparse else Stepper)(rule, method, *arguments, **keywords)
