"""Tells each parameter's count to the host, so that a branch on it can pick the variant and skip its work.

A count on the CPU is simply read. Reading one on a device would wait, so the host keeps a copy and counts along.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from optdsl.runtime import torch_private
from optdsl.runtime.backend import capture
from optdsl.runtime.params import dtensor
from optdsl.runtime.params.describe import variants_for_count
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Groups, Method, States, Variant
from optdsl.runtime.rule.hyperparameters import Answers

NOT_STARTED = -1.0  # the count of a parameter without state
Counts = dict[int, float | None]  # by the parameter's id; None where the host cannot know


class _Copy(NamedTuple):
    """What a count on a device holds, for as long as nobody else writes to it."""

    version: object  # None: a CUDA graph counts it, unseen, from now on
    value: float | None


_copies: Any = WeakIdKeyDictionary()  # by the count's tensor, since several steppers may share one


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def read_counts(groups: Groups, states: States, *, device_may_skip: bool) -> Counts:
    """Each parameter's count. With `device_may_skip` a device decides whether a step counts, so its counts are None."""
    params = [param for group in groups for param in group["params"]]
    if capture.is_capturing():
        return dict.fromkeys(map(id, params))
    return {id(param): _count(param, states.get(param), device_may_skip) for param in params}


def _count(param: torch.Tensor, entries: Any, device_may_skip: bool) -> float | None:
    if device_may_skip and not _is_on_host(param):
        return None
    if not entries:
        return NOT_STARTED
    try:
        step = entries.get("step", 0.0)
        if not isinstance(step, torch.Tensor) or _is_on_host(step):
            return float(dtensor.local(step))
        if (copy := _copies.get(step)) is None or copy.version not in (None, torch_private.version_of(step)):
            copy = _copies[step] = _Copy(torch_private.version_of(step), float(step))
        return copy.value  # type: ignore[no-any-return]
    except (RuntimeError, TypeError, ValueError):  # it has no value, or is no count, which the step will report
        return None


def count_along(counts: Counts, members: Iterable[Member], states: States) -> None:
    """Update the host's copies of the counts, when a step has added one to those of these members."""
    is_captured = capture.is_capturing()
    for member in (member for member in members if not _is_on_host(member.param)):
        step, count = states[member.param]["step"], counts.get(id(member.param))
        if is_captured:
            _copies[step] = _Copy(None, None)
        elif count is not None:
            _copies[step] = _Copy(torch_private.version_of(step), max(count, 0.0) + 1)
        elif step in _copies and _copies[step].version is not None:
            del _copies[step]


def variants_at(
    method: Method, member: Member, answers: Answers, count: float | None, new: frozenset[str]
) -> tuple[Variant, ...]:
    """A member's variants at a count. `new` is the state that the step adds to what the parameter has already."""
    values = answers.of_group(member.group)
    if count == NOT_STARTED:
        return variants_for_count(method, member, values, 0.0, member.rule.states)
    return variants_for_count(method, member, values, count, new)


class CountVariants:
    """The variants that some members were given for their counts. It tells whether later counts give the same."""

    def __init__(self, method: Method, members: Sequence[Member]) -> None:
        self._method = method
        samples: dict[tuple[Any, ...], Member] = {}
        self._samples = [samples.setdefault((m.group, id(m.views), m.count_variants), m) for m in members]
        self._ids = [id(member.param) for member in members]
        self.fit_any_count = not any(member.count_variants for member in members)  # both sides of each branch run

    def hold_for(self, counts: Counts, answers: Answers) -> bool:
        cases = set(zip(self._samples, map(counts.get, self._ids), strict=True))
        return all(variants_at(self._method, m, answers, n, frozenset()) == m.count_variants for m, n in cases)
