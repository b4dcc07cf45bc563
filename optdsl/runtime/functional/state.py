"""The state of the functional form: checking it, moving it, and naming its tensors for a flat file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.params import shapes, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Rule, Values, active

State = dict[str, Any]

IN_EVAL_MODE = "eval_mode"  # a key that state has from `eval` until `train`
_ON_THE_CPU = ("step", IN_EVAL_MODE)
_RANKS = range(9)


def check(member: Member, state: Any) -> None:
    """Raise unless `state` is None or fits the member's tensor."""
    if state is None:
        return
    rule = member.rule
    if not isinstance(state, Mapping):
        raise ValueError(f"{rule.name}: the state of {member} must be a dict or None, not {type(state).__name__}")
    for key, value in state.items():
        if fault := _fault(member, key, value):
            raise ValueError(f"{rule.name}: the state '{key}' of {member} {fault}")
    # State that starts at a value of the rule's choosing may begin late, as when `momentum` is turned on.
    may_be_new = {name for method in rule.methods for name in method.new_slots.values()}
    own = [stored.name for stored in member.stored[1:] if stored.name not in may_be_new]
    if state and (missing := _missing(rule, state, own)):
        raise ValueError(f"{rule.name}: the state '{missing[0]}' of {member} is missing")


def _fault(member: Member, key: str, value: Any) -> str | None:
    rule = member.rule
    if key not in rule.states and key not in _ON_THE_CPU:
        return "is not one that this rule keeps"
    if not isinstance(value, Tensor):
        return None if key == "step" and type(value) in (int, float) else f"is a {type(value).__name__}, not a tensor"
    if key not in rule.own_states:
        return f"has shape {tuple(value.shape)}, not ()" if value.ndim else None
    stored = member.stored_state(key)
    shape, dtype = storage.tensor_types(rule, stored, member.shape, member.dtype)[key]
    device = member.device if stored.domain else member.scalar_device
    if value.layout is not torch.strided:
        return "is sparse"
    shape = member.stored_shape if stored.domain == "elements" else shape
    if value.shape != shape:
        return f"has shape {tuple(value.shape)}, not {shape}"
    if not (value.is_complex() if dtype.is_complex else value.is_floating_point()):
        return f"has dtype {value.dtype}, not {dtype}"
    return f"is on {value.device}, not {device}: move it with to_device" if value.device != device else None


def _missing(rule: Rule, state: Mapping[str, Any], own: list[str]) -> list[str]:
    """The keys that `state` lacks. Before the first step it need hold only what other methods have made."""
    if "step" not in state:
        return ["step"]
    return [name for name in (*(own if state["step"] > 0 else ()), *rule.shared_states) if name not in state]


def to_device(state: Any, device: torch.device) -> Any:
    if isinstance(state, Tensor):
        return state.cpu() if state.dtype is torch.float64 and device.type == "mps" else state.to(device)
    if isinstance(state, Mapping):
        return {
            key: to_device(value, torch.device("cpu") if key in _ON_THE_CPU and isinstance(value, Tensor) else device)
            for key, value in state.items()
        }
    return [to_device(item, device) for item in state] if isinstance(state, list | tuple) else state


def flatten(prefix: str, state: Any) -> dict[str, Tensor]:
    flat = {}
    for key, item in state.items() if isinstance(state, Mapping) else enumerate(state or ()):
        name = _joined(prefix, str(key))
        if isinstance(item, Tensor):
            flat[name] = item.detach().contiguous()
        elif isinstance(item, int | float):
            flat[name] = torch.tensor(item, dtype=torch.float64)
        else:
            # A tensor that has not started leaves a count of 0, so that a reader can tell it from one that was lost.
            flat |= flatten(name, item or {"step": 0})
    return flat


def unflatten(rule: Rule, values: Values, prefix: str, flat: Mapping[str, Tensor]) -> Any:
    found: dict[str, State] = {}
    start = f"{prefix}." if prefix else ""
    for key, value in flat.items():
        if key.startswith(start):
            owner, _, name = key.removeprefix(start).rpartition(".")
            found.setdefault(owner, {})[name] = value
    if "" in found:
        return _completed(rule, values, prefix, found[""])
    # A file does not keep the order. Shorter names first puts a list's positions back in theirs.
    owners = sorted(found, key=lambda owner: (len(owner), owner))
    return {owner: _completed(rule, values, _joined(prefix, owner), found[owner]) for owner in owners} or None


def _completed(rule: Rule, values: Values, prefix: str, state: State) -> State | None:
    if state.keys() == {"step"} and state["step"] == 0:
        return None
    # Which keys there must be may depend on the tensor's rank, which is not known here: any rank's will do.
    method = rule.step
    variants = (method.variant_of(values | shapes.facts(rule, method, (2,) * rank, torch.float32)) for rank in _RANKS)
    candidates = [active(method.mentions, variant) for variant in variants]
    _, missing = min(
        ((-len(state.keys() & set(own)), _missing(rule, state, own)) for own in candidates),
        key=lambda each: (each[0], len(each[1])),
    )
    if missing:
        raise ValueError(f"{rule.name}: the flattened state lacks '{_joined(prefix, missing[0])}'")
    return state


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
