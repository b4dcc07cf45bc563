"""The text of `optimizer.explain()`."""

import math

from optdsl.runtime import storage
from optdsl.runtime.description import Rule
from optdsl.runtime.engine import Engine, Groups, States
from optdsl.runtime.members import Member
from optdsl.runtime.roster import Assignment
from optdsl.runtime.runner import GRADIENT_COLUMN

_MOST_NAMED = 8


def explain(rule: Rule, engine: Engine, groups: Groups, states: States, last_step: list[Assignment]) -> str:
    trainable = {id(param) for group in groups for param in group["params"] if param.requires_grad}
    assignments = last_step or engine.roster(groups, states, supposed=trainable).assignments
    lines = [f"{rule.name}, {'in the last step' if last_step else 'once it has gradients'}:"]
    for assignment in assignments:
        members, work = assignment.members, assignment.work
        backend = assignment.make_runner.backend  # type: ignore[attr-defined]
        flags = [name for name, value in work.variant._asdict().items() if value]
        lines += [
            f"  {backend}: {_count(len(members), 'tensor')} of group {assignment.group} on {work.device}, "
            f"{_count(_elements(members), 'element')} ({assignment.reason})",
            f"    parameters: {_names(members)}",
            f"    storage: {', '.join(f'{stored.name} {stored.format}' for stored in members[0].stored)}",
            *([f"    variant: {', '.join(flags)}"] if flags else []),
            f"    {_memory([assignment])}",
        ]
    placed = {id(member.param) for assignment in assignments for member in assignment.members}
    if idle := sum(id(param) not in placed for group in groups for param in group["params"]):
        lines.append(f"  left alone: {_count(idle, 'tensor')} with no gradient")
    if len(assignments) > 1:
        lines.append(f"  in all, {_memory(assignments)}")
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _elements(members: list[Member]) -> int:
    return sum(math.prod(member.local_shape) for member in members)


def _names(members: list[Member]) -> str:
    names = [str(member.index) if member.name is None else member.name for member in members]
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _memory(assignments: list[Assignment]) -> str:
    weights = gradients = state = elements = 0
    for assignment in assignments:
        gradient = dict(assignment.work.formats).get(GRADIENT_COLUMN)
        for member in assignment.members:
            count = math.prod(member.local_shape)
            elements += count
            weights += count * member.dtype.itemsize
            gradients += count * (gradient.dtype.itemsize * (1 + member.dtype.is_complex) if gradient else 1)
            for stored in member.stored:
                types = storage.tensor_types(member.rule, stored, member.local_shape, member.dtype)
                state += sum(math.prod(shape) * dtype.itemsize for shape, dtype in types.values())
    shares = [amount / max(elements, 1) for amount in (weights + gradients + state, weights, gradients, state)]
    return "{:.2f} bytes per parameter: weight {:.2f}, gradient {:.2f}, state {:.2f}".format(*shares)
