"""Drives a rule's eager function over a list of tensors without changing any, so that autograd can follow."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optdsl.runtime import shapes, storage
from optdsl.runtime.description import IsNew, Rule, SharedState, Values
from optdsl.runtime.eager.frame import Frame
from optdsl.runtime.members import Member
from optdsl.runtime.runner import as_float64
from optdsl.runtime.torch_code import run_torch_code

State = Mapping[str, torch.Tensor]


def pure_step(
    rule: Rule, values: Values, members: Sequence[Member], gradients: Sequence[torch.Tensor], states: Sequence[State]
) -> list[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
    """An empty state starts. Each tensor's state holds its own copy of the rule's Shared state."""
    method = rule.step
    shared = next(({name: state[name] for name in rule.shared_states} for state in states if state), {})
    values = dict(values)
    for key, source in method.numbers.items():
        if isinstance(source, SharedState | IsNew):
            values[key] = shared.get(source.state, 0.0) if isinstance(source, SharedState) else not shared
    frames = [_frame(*each, values) for each in zip(members, gradients, states, strict=True)]
    updates = [method.update(member.variant, frame) for member, frame in zip(members, frames, strict=True)]
    for stage in method.stages:
        for member, frame, update in zip(members, frames, updates, strict=True):
            next(update)
            if stage.torch_code and stage.torch_code.when(member.variant):
                frame.values.update(run_torch_code(method, stage.torch_code, member, frame.values.__getitem__))
        for total in stage.totals:
            terms = (f.values[total.term] for m, f in zip(members, frames, strict=True) if total.when(m.variant))
            values[total.key] = sum(terms, 0.0)
            for frame in frames:
                frame.values[total.key] = values[total.key]
    if method.update_shared and members:
        whole_model = Frame(values)
        method.update_shared(members[0].variant, whole_model)
        shared |= whole_model.new
    return [_results(*each, shared) for each in zip(members, frames, states, strict=True)]


def _frame(member: Member, gradient: torch.Tensor, state: State, values: Values) -> Frame:
    rule, dtype = member.rule, storage.arithmetic_dtype(member.dtype)
    shape = shapes.viewed((*member.shape, 2) if member.dtype.is_complex else member.shape, rule.matrix_view)

    def elements(tensor: torch.Tensor) -> torch.Tensor:
        return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).to(dtype).reshape(shape)

    frame = Frame(values | member.facts, shape, dtype, member.device, elements(member.param), elements(gradient))
    frame.step = (float(state["step"]) if state else 0.0) + 1
    for key, source in rule.step.slots.items():
        if isinstance(source, IsNew):
            frame.values[key] = source.state not in state
    for stored in member.stored[1:]:
        if (value := state.get(stored.name)) is None:
            frame.state[stored.name] = frame.spread(0.0, stored.domain) if stored.domain else 0.0
        else:
            frame.state[stored.name] = elements(value) if stored.domain == "elements" else value
    return frame


def _results(
    member: Member, frame: Frame, state: State, shared: Values
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    def in_storage(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        value = value.to(dtype, copy=True)  # never an alias of an input, nor a spread view
        if member.dtype.is_complex:
            return torch.view_as_complex(value.reshape(*member.shape, 2).contiguous())
        return value.reshape(member.shape)

    new: dict[str, Any] = {**state, "step": as_float64(frame.step, torch.device("cpu"))}
    latest = frame.state | frame.new
    for stored in member.stored[1:]:
        value = latest[stored.name]
        if stored.domain == "elements":
            new[stored.name] = in_storage(value, stored.format.dtype)
        else:
            new[stored.name] = value.clone() if stored.domain else as_float64(value, member.scalar_device).clone()
    for name in member.rule.shared_states:
        new[name] = as_float64(shared.get(name, 0.0), member.scalar_device).clone()
    parameter = frame.parameter if frame.new_parameter is None else frame.new_parameter
    return in_storage(parameter, member.dtype.to_real()), new
