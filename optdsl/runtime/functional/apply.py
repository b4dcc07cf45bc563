"""Checks the arguments of one call of the functional form, and runs the method on the tensors that take part."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optdsl.interface import WITHOUT_GRADIENT
from optdsl.runtime.backend.runner import as_float64
from optdsl.runtime.functional import state as functional_state
from optdsl.runtime.functional.pure import run_pure
from optdsl.runtime.functional.state import IN_EVAL_MODE, State
from optdsl.runtime.params import dtensor, strides
from optdsl.runtime.params.describe import describe, variants_for_count
from optdsl.runtime.params.given import as_state, as_vector, checked_loss, loss_sign
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.refusals import refuse_defaults
from optdsl.runtime.rule.description import Method, Rule, Values
from optdsl.runtime.rule.hyperparameters import REQUIRED, Reader


def apply(
    rule: Rule,
    method: Method,
    group: dict[str, Any],
    keys: list[Any],
    tensors: list[Any],
    grads: list[Any],
    states: list[Any],
    loss: Any = None,
    supplied: Sequence[Any] = (),
) -> tuple[list[Tensor], list[State | None]]:
    """Run `method` on the tensors that take part. The others, and their state, come back as they are."""
    is_step, mode = method is rule.step, method.name if rule.has_modes else None
    if "lr" in rule.hyperparameters:
        group.setdefault("lr", REQUIRED if "lr" in method.questions else 1.0)
    answers = Reader(rule, method, keep_tensors=True).read([group], assertions=True)
    group |= {"params": [_as_parameter(*each) for each in zip(keys, tensors, strict=True)], "param_names": keys}
    members = []
    for member, grad, state in zip(describe(rule, method, [group], answers), grads, states, strict=True):
        functional_state.check(member, state)
        in_eval = bool(state) and IN_EVAL_MODE in state
        if in_eval and is_step:
            raise RuntimeError(f"{rule.name}: the state of {member} is in eval mode: call train() before a step")
        is_in_that_mode = mode == ("eval" if in_eval else "train")
        if (grad is not None if method.takes_gradient else state) and not is_in_that_mode:
            members.append(member)
            member.new = frozenset() if state else frozenset({"step"})
    if is_step:
        refuse_defaults(method, members, chunks_settled=0)

    # Every tensor's state has a copy of the rule's Shared state, also that of a tensor with no gradient in this step.
    shared = next(({name: state[name] for name in rule.shared_states} for state in states if state), {})
    if members and rule.shared_states and not shared and not is_step:
        raise ValueError(f"{rule.name}: {method.name} needs the state of at least one step")
    given = [(m, _gradient(m, grads[m.index]) if method.takes_gradient else m.param, states[m.index]) for m in members]
    given = [each for each in given if not (is_step and _has_nothing_to_start_from(*each, answers.of_group(0)))]
    members = [member for member, _, _ in given]
    values = answers.of_group(0)
    if method.loss_key and members:
        number = checked_loss(rule, loss) * loss_sign(members)
        values[method.loss_key] = as_float64(number, members[0].scalar_device) if torch.is_tensor(number) else number
    given = [(m, grad, _with_given(m, state, supplied[m.index] if supplied else None)) for m, grad, state in given]
    results = run_pure(rule, method, values, shared, given) if members else []
    shared = {name: results[0][1][name] for name in rule.shared_states} if results else {}
    new_tensors = list(tensors)
    new_states = [{**state, **{k: v.clone() for k, v in shared.items()}} if state else None for state in states]
    for member, (tensor, state) in zip(members, results, strict=True):
        if mode == "eval":
            state[IN_EVAL_MODE] = torch.tensor(True)
        elif mode == "train":
            del state[IN_EVAL_MODE]
        new_tensors[member.index], new_states[member.index] = tensor, state
    idle = {index: state for index, state in enumerate(new_states) if state and grads[index] is None}
    if is_step and idle and (idle_method := rule.by_name.get(WITHOUT_GRADIENT)):
        lent = {"step": results[0][1]["step"]} if results else {}
        shown = {
            i: state | lent if idle_method.borrows_count(tensors[i].itemsize) else state for i, state in idle.items()
        }
        moved, after = apply(rule, idle_method, group, keys, tensors, grads, list(map(shown.get, range(len(keys)))))
        for index, state in idle.items():
            new_tensors[index], new_states[index] = moved[index], {**(after[index] or {}), "step": state["step"]}
    return new_tensors, new_states


def _with_given(member: Member, state: State | None, supplied: Any) -> State | None:
    """The state with these Given values in it."""
    if not isinstance(supplied, Mapping | None):
        raise ValueError(f"given must hold a dict by name, or None, for {member}, not a {type(supplied).__name__}")
    vectors = {name: as_vector(member.rule, name, value) for name, value in (supplied or {}).items()}
    for stored in (stored for stored in member.stored[1:] if stored.name in member.rule.given_states):
        if stored.name in vectors or stored.name not in (state or ()):
            value = as_state(member, stored, vectors.get(stored.name)).to(member.scalar_device, stored.format.dtype)
            state = {"step": 0, **(state or {}), stored.name: value.to(member.device) if stored.domain else value}
    return state


def _has_nothing_to_start_from(member: Member, gradient: Tensor, state: State | None, values: Values) -> bool:
    """As in the class, a rule that starts with a decomposition waits for a gradient that is not zero."""
    method, plain = member.rule.step, torch.func.debug_unwrap(gradient)
    if state or not (method.decomposes_at_times and member.numel and strides.has_values(plain)):
        return False
    first = variants_for_count(method, member, values, 0.0, member.rule.states)
    return any(map(method.decomposes, first)) and not plain.any()


def _as_parameter(key: Any, tensor: Any) -> Tensor:
    """A tensor that `describe` accepts. It refuses repeated and expanded ones, which only an update in place must."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor {key!r} is a {type(tensor).__name__}; a list or dict must hold tensors only")
    if dtensor.is_sharded(tensor):
        raise ValueError(f"tensor {key!r} is a DTensor, which the functional form does not take: use full_tensor()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    return tensor.contiguous() if strides.overlaps_itself(tensor) else tensor.view_as(tensor)


def _gradient(member: Member, grad: Any) -> Tensor:
    if not isinstance(grad, Tensor):
        fault = f"is a {type(grad).__name__}, not a tensor"
    elif grad.layout is not torch.strided:
        fault = "is sparse"
    elif grad.shape != member.stored_shape:
        fault = f"has shape {tuple(grad.shape)}"
    elif not (grad.is_complex() if member.dtype.is_complex else grad.is_floating_point()):
        fault = f"has dtype {grad.dtype}, and the tensor {member.dtype}"
    elif grad.device != member.device:
        fault = f"is on {grad.device}, and the tensor on {member.device}"
    else:
        return -grad if member.options.maximize else grad
    raise ValueError(f"{member.rule.name}: the grad of {member} {fault}")
