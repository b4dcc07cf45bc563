"""Speaks up about group keys that the rule does not know, where the user must have expected them to work."""

import copy
import inspect
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch

from optdsl.interface import OPTIONS, RESERVED_GROUP_KEYS
from optdsl.runtime import torch_private
from optdsl.runtime.rule import settings
from optdsl.runtime.rule.description import Groups, Rule
from optdsl.runtime.rule.near_misses import near_miss


def check_last(rule: Rule, groups: Groups) -> None:
    """Refuse a key that would change the update in a followed package, and warn of a near miss of one of ours."""
    group, ours = groups[-1], [*rule.hyperparameters, *OPTIONS]
    known = {*ours, *RESERVED_GROUP_KEYS, *rule.shared_states, "step"}  # many programs count in their groups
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
    """A group that says what to read in place of a key that only a followed package keeps.

    Libraries rebuild a mapping as `type(group)(items)`, so the constructor is that of `dict`. Its copies have no hints.
    """

    rule: Rule | None = None

    def __missing__(self, key: str) -> Any:
        if self.rule and (hint := self.rule.followed.absent.get(key)):
            raise KeyError(f"{self.rule.name} keeps no {key} in its groups: {hint}")
        raise KeyError(key)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `torch.load` refuses a call of `dict`


torch_private.flatten_as_dict(_HintingGroup)


def with_hints(rule: Rule, params: Any) -> Any:
    """A constructor's `params`, with groups that give hints wherever the caller cannot tell them from its own.

    As in torch, a dict that the caller holds must be the group, since writing to it sets the rate. One that only the
    list holds is replaced there, so that `params[0]` is still the group.
    """
    is_wanted = rule.followed.absent or rule.followed.opt_in  # which needs a list, to look at it before torch does
    if not is_wanted or isinstance(params, torch.Tensor | Set) or not isinstance(params, Iterable):
        return params
    groups = params if type(params) is list else list(params)
    if not rule.followed.absent:
        return groups
    if groups and not isinstance(groups[0], dict):
        groups = [{"params": list(groups)}]
    for index in range(len(groups)):
        if type(groups[index]) is dict and _references(groups, index) == _references([{}], 0):
            groups[index] = _HintingGroup(groups[index])
            groups[index].rule = rule
    return groups


def _references(items: list[Any], index: int) -> int:
    return sys.getrefcount(items[index])
