"""A rule as a pure function: tensors and state in, new tensors and state out."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from optdsl.runtime import state as states
from optdsl.runtime.description import IsNew, Rule
from optdsl.runtime.eager.pure import State, pure_step
from optdsl.runtime.hyperparameters import Settings
from optdsl.runtime.members import Member
from optdsl.runtime.roster import check_groups, enlist


@dataclass(frozen=True)
class Functional:
    """Made by `Rule.functional(...)`. `tensor` is a tensor, or a list or dict of them; `grad` and `state` match it."""

    _optimizer: Any
    _settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, optimizer: Any, given: dict[str, Any]) -> "Functional":
        rule: Rule = optimizer._rule
        parameters = inspect.signature(optimizer).parameters
        settings = {name: parameters[name].default for name in (*rule.hyperparameters, "maximize")}
        for name in given.keys() - settings.keys():
            raise TypeError(f"{rule.name}.functional takes {', '.join(settings)}, not '{name}'")
        settings |= {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
        for name, value in settings.items():
            if value is inspect.Parameter.empty and name != "lr":
                raise TypeError(f"{rule.name} needs a value for '{name}'")
        if settings.get("lr") is not inspect.Parameter.empty:
            check_groups(rule, [{**settings, "params": []}])
        return cls(optimizer, tuple(settings.items()))

    @property
    def _rule(self) -> Rule:
        rule: Rule = self._optimizer._rule
        return rule

    def __repr__(self) -> str:
        return f"{self._rule.name}.functional({', '.join(f'{name}={value!r}' for name, value in self._settings)})"

    def clone(self) -> "Functional":
        return replace(self)

    def step(self, lr: Any, tensor: Any, grad: Any, state: Any = None) -> tuple[Any, Any]:
        """Returns the new tensor and the new state. A `state` of None starts; an `lr` of None is the rule's own."""
        if isinstance(tensor, torch.Tensor):
            tensors, new_states = self.step(lr, [tensor], [grad], [state])
            return tensors[0], new_states[0]
        rule, keys = self._rule, list(tensor) if isinstance(tensor, Mapping) else range(len(tensor))
        gradients, old = (
            _matched(grad, keys, "grad"),
            [None] * len(keys) if state is None else _matched(state, keys, "state"),
        )
        group = dict(self._settings) | ({} if lr is None else {"lr": lr})
        values = Settings(rule, rule.step, keep_tensors=True).refresh(group, assertions=True)
        group |= {"params": [tensor[key] for key in keys], "param_names": list(keys)}
        everyone = list(enlist(rule, rule.step, [group], [values]))
        members = [member for member in everyone if gradients[member.index] is not None]
        for member in members:
            _check(member, gradients[member.index], old[member.index] or {})
        signed = [-gradients[m.index] if m.options.maximize else gradients[m.index] for m in members]
        results = dict(
            zip(members, pure_step(rule, values, members, signed, [old[m.index] or {} for m in members]), strict=True)
        )
        pairs = [results.get(member, (member.param, old[member.index])) for member in everyone]
        if isinstance(tensor, Mapping):
            return {key: pair[0] for key, pair in zip(keys, pairs, strict=True)}, {
                key: pair[1] for key, pair in zip(keys, pairs, strict=True)
            }
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def to_device(self, state: Any, device: torch.device | str) -> Any:
        """The count stays on the CPU, where reading it waits for nothing."""
        if isinstance(state, torch.Tensor):
            return state if state.dtype is torch.float64 and torch.device(device).type == "mps" else state.to(device)
        if isinstance(state, Mapping):
            return {
                k: v.cpu() if k == "step" and isinstance(v, torch.Tensor) else self.to_device(v, device)
                for k, v in state.items()
            }
        return None if state is None else [self.to_device(item, device) for item in state]

    def state_flatten(self, prefix: str, state: Any) -> dict[str, torch.Tensor]:
        if isinstance(state, torch.Tensor):
            return {prefix: state.detach().contiguous()}
        items = state.items() if isinstance(state, Mapping) else enumerate(state or ())
        return {k: v for key, item in items for k, v in self.state_flatten(f"{prefix}.{key}", item).items()}

    def state_unflatten(self, prefix: str, flat: Mapping[str, torch.Tensor], device: torch.device | str = "cpu") -> Any:
        """The state of a list comes back as a dict by position, which `step` accepts too."""
        found: dict[str, dict[str, torch.Tensor]] = {}
        for key, value in flat.items():
            if key.startswith(f"{prefix}."):
                owner, _, name = key[len(prefix) + 1 :].rpartition(".")
                found.setdefault(owner, {})[name] = value
        rule = self._rule
        certain = [name for name, when in rule.step.mentions.items() if when.__name__ == "always"]
        for owner, entries in found.items():
            for name in (name for name in ("step", *certain) if name not in entries):
                raise ValueError(
                    f"{rule.name}: the flattened state lacks '{'.'.join(filter(None, (prefix, owner, name)))}'"
                )
        return self.to_device(found.get("", found), device) if found else None


def _matched(given: Any, keys: Any, what: str) -> list[Any]:
    if isinstance(given, Mapping):
        return [given.get(key, given.get(str(key))) for key in keys]
    if isinstance(given, torch.Tensor) or not isinstance(keys, range) or len(given) != len(keys):
        raise ValueError(
            f"{what} must have one entry for each of the {len(keys)} tensors, in the same kind of container"
        )
    return list(given)


def _check(member: Member, gradient: torch.Tensor, state: State) -> None:
    rule = member.rule
    if gradient.shape != member.shape or gradient.layout is not torch.strided:
        raise ValueError(
            f"{rule.name}: the gradient of {member} must be dense and of that shape, not {tuple(gradient.shape)}"
        )
    may_be_new = {source.state for source in rule.step.slots.values() if isinstance(source, IsNew)}
    for stored in (states.STEP, *member.stored[1:]) if state else ():
        if stored.name in state or stored.name not in may_be_new:
            states.check(member, stored, state)
