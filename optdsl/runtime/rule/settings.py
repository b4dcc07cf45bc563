"""Judges the settings of the packages that a rule follows, wherever they are given: as arguments, or in a group."""

from collections.abc import Mapping, Sequence
from typing import Any

from optdsl.followed import Setting, split_item


def refusal(name: str, value: Any, setting: Setting, group: Mapping[str, Any]) -> str | None:
    """Why the rule cannot follow this value, if it cannot. `group` has the hyperparameters that are known."""
    if setting.only is None or any(is_same(value, allowed) for allowed in setting.only):
        return None
    if setting.matters_with in group and is_same(group[setting.matters_with], 0):
        return None
    return f"{name}={value!r} is not supported: {setting.help}"


def is_same(value: Any, other: Any) -> bool:
    """Lists equal tuples and arrays, and None and `{}` equal False, since a data file cannot spell them."""
    return bool(_comparable(value) == _comparable(other))


def _comparable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(_comparable, value))
    return False if value is None or (isinstance(value, Mapping) and not value) else value


def value_at(group: Mapping[str, Any], target: str) -> Any:
    name, index = split_item(target)
    return group.get(name) if index is None else dict(enumerate(group[name])).get(index)


def with_value_at(group: Mapping[str, Any], target: str, value: Any) -> dict[str, Any]:
    """The hyperparameter that `target` names, by its name, after `value` has been put there."""
    name, index = split_item(target)
    return {name: value if index is None else (*group[name][:index], value, *group[name][index + 1 :])}
