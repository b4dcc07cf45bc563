"""Reads hyperparameters from a parameter group, answers a rule's questions about them and runs its checks."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from optdsl.interface import kind_of
from optdsl.runtime.description import Method, Rule, Values

Number = float | torch.Tensor
Items = Sequence[Any]


class _Required:
    def __repr__(self) -> str:
        return "<required>"


REQUIRED: Any = _Required()  # the default of a hyperparameter that has none, after one that has

_WORDS = {"number": "a number", "bool": "a bool", "string": "a string", "tuple": "a sequence", "none": "None"}
_IMMUTABLE = (float, int, bool, str, type(None))


def _simple(value: Any, name: str, keep_tensors: bool) -> Any:
    """`value` as a float, a bool, a string, None, a tuple of these, or a tensor that must not be read."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        # Reading an accelerator's tensor would wait for it, and would freeze the value in a CUDA graph.
        if keep_tensors or not value.is_cpu:
            return value.reshape(()) if value.ndim else value
        return _simple(value.item(), name, keep_tensors)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return tuple(_simple(item, name, keep_tensors) for item in value)
    if hasattr(value, "tolist"):
        return _simple(value.tolist(), name, keep_tensors)
    raise ValueError(f"{name} must be made of numbers, bools, strings and None, but {name}={value!r}")


def read(rule: Rule, name: str, value: Any, *, keep_tensors: bool = False) -> Any:
    if value is REQUIRED:
        raise TypeError(f"{rule.name} needs a value for '{name}'")
    simple, kinds = _simple(value, name, keep_tensors), rule.hyperparameters[name]
    kind = kind_of(simple)
    if kind in kinds:
        return simple
    if kind == "number" and "bool" in kinds and simple in (0, 1):
        return bool(simple)
    if kind == "bool" and "number" in kinds:
        return float(simple)
    hint = ""
    if kind == "string" and "number" in kinds:
        hint = " (YAML reads 1e-3 as a string: write 1.0e-3)"
    expected = " or ".join(_WORDS[kind] for kind in kinds)
    raise ValueError(f"{rule.name}: {name} must be {expected}, but {name}={value!r}{hint}")


def check(
    rule: Rule,
    method: Method,
    group: Mapping[str, Any],
    values: Values,
    *,
    assertions: bool,
    parameter: str | None = None,
) -> None:
    """Raise for the first check that fails. Those on shapes run if `values` holds a `parameter`'s facts."""
    for description, holds in zip(method.checks, method.run_checks(values), strict=True):
        applies = description.uses_shape == (parameter is not None)
        if applies and (assertions or description.uses_shape or not description.is_assertion) and not holds:
            found = [f"{name}={group[name]!r}" for name in description.hyperparameters]
            found += [parameter] if parameter else []
            raise ValueError(f"{rule.name}: {description.text}, but got {', '.join(found)}")


class Settings:
    """The answers for one method and one group. Only what has changed since the last step is read again."""

    def __init__(self, rule: Rule, method: Method, *, keep_tensors: bool = False) -> None:
        self.values: Values = dict.fromkeys((*method.numbers, *method.facts), math.nan)
        self.version = 0  # changes with `values`
        self._rule = rule
        self._method = method
        self._keep_tensors = keep_tensors
        self._seen: dict[str, Any] = {}

    def refresh(self, group: Mapping[str, Any], *, assertions: bool = False) -> Values:
        """A scheduler may overshoot a bound by a rounding error, so a step does not repeat the assertions."""
        must_check = assertions
        try:
            for name in self._rule.hyperparameters:
                if name not in group:
                    raise ValueError(f"{self._rule.name}: a parameter group has lost its '{name}'")
                if (value := group[name]) is not self._seen.get(name, REQUIRED) or value is REQUIRED:
                    must_check |= self._read(name, value)
            if must_check:
                check(self._rule, self._method, group, self.values, assertions=assertions)
        except Exception:
            self._seen.clear()
            self.values = dict.fromkeys(self.values, math.nan)
            raise
        return self.values

    def _read(self, name: str, value: Any) -> bool:
        """Returns whether more than numbers has changed."""
        simple = read(self._rule, name, value, keep_tensors=self._keep_tensors)
        is_reshaped = self.version == 0
        for key, question in self._method.questions.get(name, ()):
            previous, self.values[key] = self.values[key], question.answer(simple)
            is_reshaped |= question.asks != "number" and repr(previous) != repr(self.values[key])
        self.version += 1
        self._seen[name] = value if _is_immutable(value) else REQUIRED
        return is_reshaped


def _is_immutable(value: object) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, _IMMUTABLE)


def check_agreement(rule: Rule, method: Method, groups: Iterable[Mapping[str, Any]]) -> None:
    groups = list(groups)
    for name in method.shared_from:
        first, *others = (read(rule, name, group[name]) for group in groups)
        for index, other in enumerate(others, 1):
            if other is not first and other != first:
                raise ValueError(
                    f"{rule.name}: all groups must agree on {name}, which feeds state that they share, "
                    f"but group 0 has {groups[0][name]!r} and group {index} has {groups[index][name]!r}"
                )
