"""Reads hyperparameters from a parameter group, answers a rule's questions about them and runs its checks."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import is_, itemgetter, methodcaller
from typing import Any

import torch

from optdsl.interface import kind_of
from optdsl.runtime.rule.description import Groups, Method, Rule, Values

Number = float | torch.Tensor
Items = Sequence[Any]


class _Required:
    """The type of `REQUIRED`, which reads well in a signature."""

    def __repr__(self) -> str:
        return "<required>"


REQUIRED: Any = _Required()  # the default of a hyperparameter that has none, after one that has

_WORDS = {"number": "a number", "bool": "a bool", "string": "a string", "tuple": "a sequence", "none": "None"}
_IMMUTABLE = {float, int, bool, str, type(None)}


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


def _read(rule: Rule, name: str, value: Any, keep_tensors: bool) -> Any:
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
            found = [f"{name}={group.get(name, False)!r}" for name in description.hyperparameters]
            found += [parameter] if parameter else []
            raise ValueError(f"{rule.name}: {description.text}, but got {', '.join(found)}")


@dataclass(frozen=True)
class Answers:
    """The answers to a method's questions about hyperparameters: under each key, a list with one for each group.

    A list is replaced when an answer in it may have changed, and never written to. So `is` tells what has changed.
    """

    columns: dict[str, list[Any]]
    unanswered: Values  # NaN under the keys of facts, totals and Shared state

    def of_group(self, number: int) -> Values:
        return self.unanswered | {key: column[number] for key, column in self.columns.items()}

    def only(self, number: int) -> "Answers":
        return Answers({key: [column[number]] for key, column in self.columns.items()}, self.unanswered)


class Reader:
    """Reads one method's hyperparameters from the groups. It goes name by name, and skips a name that is unchanged."""

    def __init__(self, rule: Rule, method: Method, *, keep_tensors: bool = False) -> None:
        self._rule = rule
        self._method = method
        self._keep_tensors = keep_tensors
        self._getters = {name: itemgetter(name) for name in rule.hyperparameters} | {
            name: methodcaller("get", name, False) for name in rule.followed.stored_if_set
        }
        self._group_count = 0
        self._seen: dict[str, list[Any]] = {}  # the groups' values, where none of them can change in place
        self._answers = Answers({}, dict.fromkeys((*method.numbers, *method.facts), math.nan))

    @property
    def has_mutable_values(self) -> bool:
        """Whether a value that it last read can change in place, as a tensor can."""
        return len(self._seen) < len(self._getters)

    def read(self, groups: Groups, *, assertions: bool = False) -> Answers:
        """A scheduler may overshoot a bound by a rounding error, so a step does not repeat the assertions."""
        seen, changed = self._seen if len(groups) == self._group_count else {}, {}
        for name, get in self._getters.items():
            try:
                given = list(map(get, groups))
            except KeyError:
                raise ValueError(f"{self._rule.name}: a parameter group has lost its '{name}'") from None
            if name not in seen or not all(map(is_, given, seen[name])):
                changed[name] = given
        if changed or assertions or not seen:
            answers, seen = self._answer(groups, changed, assertions), seen | changed
            for name in changed:
                if not _is_immutable(seen[name]):
                    del seen[name]
            self._answers, self._seen, self._group_count = answers, seen, len(groups)
        return self._answers

    def _answer(self, groups: Groups, changed: dict[str, list[Any]], assertions: bool) -> Answers:
        old, columns = self._answers.columns, {}
        must_check = assertions or not old
        for name, given in changed.items():
            # A scheduler changes every group's `lr` at every step, so floats must cost next to nothing.
            are_floats = set(map(type, given)) == {float} and "number" in self._rule.hyperparameters[name]
            simple = given if are_floats else self._simplified(name, given)
            if name in self._method.shared_from and len(given) > 1:
                check_agreement(self._rule, name, dict(enumerate(given)))
            for key, question in self._method.questions.get(name, ()):
                is_itself = are_floats and question.asks == "number" and not question.path
                columns[key] = simple if is_itself else list(map(question.answer, simple))
                must_check |= question.asks != "number" and columns[key] != old.get(key)
        answers = Answers(old | columns, self._answers.unanswered)
        for number, group in enumerate(groups) if must_check else ():
            check(self._rule, self._method, group, answers.of_group(number), assertions=assertions)
        return answers

    def _simplified(self, name: str, given: list[Any]) -> list[Any]:
        """Groups mostly share one object, which is then read once."""
        distinct = dict(zip(map(id, given), given, strict=True))
        simple = {key: _read(self._rule, name, value, self._keep_tensors) for key, value in distinct.items()}
        return [simple[id(value)] for value in given]


def _is_immutable(values: Iterable[Any]) -> bool:
    if set(map(type, values)) <= _IMMUTABLE:
        return True
    return all(_is_immutable(v) if type(v) is tuple else isinstance(v, tuple(_IMMUTABLE)) for v in values)


def check_agreement(rule: Rule, name: str, by_group: Mapping[int, Any]) -> None:
    first = _read(rule, name, by_group[0], keep_tensors=False)
    for number, value in by_group.items():
        if value is not by_group[0] and _read(rule, name, value, keep_tensors=False) != first:
            raise ValueError(
                f"{rule.name}: all groups must agree on {name}, which feeds state that they share, "
                f"but group 0 has {by_group[0]!r} and group {number} has {value!r}"
            )
