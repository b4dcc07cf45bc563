"""Speaks up about group keys that the rule does not know, where the user must have expected them to work."""

import inspect
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch

from optdsl.interface import OPTIONS, RESERVED_GROUP_KEYS
from optdsl.runtime.rule import settings
from optdsl.runtime.rule.description import Groups, Rule
from optdsl.runtime.rule.near_misses import near_miss


def check_last(rule: Rule, groups: Groups) -> None:
    """Refuse a key that would change the update in a followed package, and warn of a near miss of one of ours."""
    group, ours = groups[-1], [*rule.hyperparameters, *OPTIONS]
    known = {*ours, *RESERVED_GROUP_KEYS, *rule.shared_states}
    others = [key for key in group if isinstance(key, str) and key not in known]
    for key in others:
        if key in rule.followed.settings and (fault := _fault(rule, key, group)):
            raise ValueError(f"{rule.name}: in group {len(groups) - 1}, {fault}")
    for key in others:
        meant = None if key in rule.followed.settings else near_miss(key, ours)
        if meant and not any(key in earlier for earlier in groups[:-1]):
            message = f"{rule.name}: the group key '{key}' has no effect; did you mean '{meant}'?"
            warnings.warn(message, stacklevel=_callers_level(rule))


def _fault(rule: Rule, key: str, group: Mapping[str, Any]) -> str | None:
    setting, value = rule.followed.settings[key], group[key]
    # Options choose how a step runs. And ZeRO copies the constructor's arguments to each group, where they agree.
    targets = [target for target in setting.same_as if target in group or target not in OPTIONS]
    if any(not settings.is_same(settings.value_at(group, target), value) for target in targets):
        return f"{key}={value!r} has no effect: it is {' and '.join(targets)} here"
    return settings.refusal(key, value, setting, group)


def _callers_level(rule: Rule) -> int:
    """The `stacklevel` of the first frame outside the constructors."""
    frame, level = inspect.currentframe(), 0
    inside = ("optdsl.", "torch.", f"{rule.package}.")
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(inside):
        frame, level = frame.f_back, level + 1
    return level


class _HintingGroup(dict[str, Any]):
    """A group that says what to read in place of a key that only a followed package keeps."""

    def __init__(self, rule: Rule, params: list[Any]) -> None:
        super().__init__(params=params)
        self._rule = rule

    def __missing__(self, key: str) -> Any:
        hint = self._rule.followed.absent.get(key)
        raise KeyError(f"{self._rule.name} keeps no {key} in its groups: {hint}" if hint else key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def with_hints(rule: Rule, params: Any) -> Any:
    """A constructor's `params`. A user's own dicts must stay the groups, so only a plain list can get hints."""
    if not rule.followed.absent or isinstance(params, torch.Tensor | Set) or not isinstance(params, Iterable):
        return params
    listed = list(params)
    return [_HintingGroup(rule, listed)] if listed and not isinstance(listed[0], dict) else listed
