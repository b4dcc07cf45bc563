"""The text of `optimizer.explain()`."""

import math
from collections import Counter
from collections.abc import Iterator

from optdsl.interface import GRADIENT_COLUMN, SLOWEST_PACKED_DECAY, Role
from optdsl.runtime.options import INT4
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.runs import runs_of
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.state import local_types, offloaded_bytes
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule.description import Groups, Rule, States
from optdsl.runtime.step.backend_choice import NO_C_KERNEL
from optdsl.runtime.step.bucketing import Bucket
from optdsl.runtime.step.explain_groups import explain_groups
from optdsl.runtime.step.stepper import Stepper

_MOST_NAMED = 8
_ROLES: dict[Role, str] = {
    "average": "it is an average that the step is linear in, so its rounding errors cancel",
    "denominator": "it is an average whose root divides the step, which the rounding of its code is made for",
    "reshaped": "it is an average, so its rounding errors fade, but the step is not linear in it",
    "slow": f"by default it keeps more than {SLOWEST_PACKED_DECAY} of its past, so rounding noise would outgrow it",
    "sum": "it is a sum, whose rounding errors never fade",
    "extreme": "it is a running extreme, which would keep the peaks of the rounding noise",
    "replaced": "it is no average, so each rounding error would count in full",
    "untraced": "the compiler cannot tell how fast it forgets its past",
    "compared": "it goes into a difference or another statistic, which would measure its rounding noise",
    "unrooted": "it is never negative, and the code for such state suits only a value whose root is taken",
    "divided": "it is divided by a state that keeps 8 bits, and a small value of that would magnify its noise",
}


def explain(rule: Rule, stepper: Stepper, groups: Groups, states: States, last_step: list[Bucket]) -> str:
    trainable = {id(param) for group in groups for param in group["params"] if param.requires_grad}
    buckets = last_step or stepper.preview(groups, states, expected=trainable).buckets
    lines = [f"{rule.name}, {'in the last step' if last_step else 'once it has gradients'}:"]
    lines += explain_groups(rule, groups)
    for bucket in buckets:
        members, work = bucket.parameters, bucket.work
        flags = [name for name, value in work.variant._asdict().items() if value]
        numbers = list(dict.fromkeys(str(member.group) for member in members))
        names = [str(member.index) if member.name is None else member.name for member in members]
        lines += [
            f"  {bucket.backend.name}: {_count(len(members), 'tensor')} of group{'s' * (len(numbers) > 1)} "
            f"{_some_of(numbers)} on {work.device}, {_count(_elements(bucket.members), 'element')} ({bucket.reason})",
            f"    parameters: {_some_of(names)}",
            f"    storage: {', '.join(map(_form, zip(*(member.stored for member in members), strict=True)))}",
            *_reasons_for_bits(members[0]),
            *_chunks(bucket),
            *([f"    variant: {', '.join(flags)}"] if flags else []),
            f"    {_memory([bucket])}",
        ]
    placed = {id(member.param) for bucket in buckets for member in bucket.members}
    if idle := sum(id(param) not in placed for group in groups for param in group["params"]):
        lines.append(f"  left alone: {_count(idle, 'tensor')} with no gradient")
    if len(buckets) > 1:
        lines.append(f"  in all, {_memory(buckets)}")
    if any(bucket.reason.startswith(NO_C_KERNEL) for bucket in buckets):
        lines.append("  for C kernels, install optdsl's `compiler` extra (pip install ziglang) and leave CC unset")
    return "\n".join(lines)


def _form(alike: tuple[Stored, ...]) -> str:
    shapes = "" if alike[0].is_swept else _some_of([*dict.fromkeys(str(stored.shape) for stored in alike)])
    return f"{alike[0].name} {alike[0].format}" + (shapes and f" of shape {shapes}")


def _chunks(bucket: Bucket) -> Iterator[str]:
    """How many chunks or blocks of each shape this rank steps."""
    counts = Counter[Shape]()
    for run in (run for member in bucket.members if member.whole.chunking for run in runs_of(member)):
        counts[run.shape] += run.count
    if counts:
        yield f"    chunks: {_some_of([f'{count:,} of {_sides(shape)}' for shape, count in counts.items()])}"


def _sides(shape: Shape) -> str:
    return " by ".join(map(str, shape or (1,)))


def _reasons_for_bits(member: Member) -> Iterator[str]:
    """Under `state_dtype="int4"`, why each coded state has the bits that it has."""
    for stored in member.stored if member.options.state_dtype is INT4 else ():
        if stored.format.code:
            role = member.rule.states[stored.name].role
            reason = _ROLES[role] if role else "it is a matrix of another shape, which is never packed"
            yield f"      {stored.name} {'gets 4' if stored.format.is_packed else 'keeps 8'} bits: {reason}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _elements(members: list[Member]) -> int:
    return sum(member.count * math.prod(member.local_shape) for member in members)


def _some_of(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _memory(buckets: list[Bucket]) -> str:
    weights = gradients = state = offloaded = elements = 0
    for member, work in {member: bucket.work for bucket in buckets for member in bucket.parameters}.items():
        gradient, count = dict(work.formats).get(GRADIENT_COLUMN), math.prod(member.local_shape)
        elements += count
        weights += count * member.dtype.itemsize
        gradients += count * (gradient.dtype.itemsize * (1 + member.dtype.is_complex) if gradient else 1)
        for stored in member.stored:
            state += sum(math.prod(shape) * dtype.itemsize for shape, dtype in local_types(member, stored).values())
            offloaded += sum(offloaded_bytes(member, stored))
    shares = [amount / max(elements, 1) for amount in (weights + gradients + state, weights, gradients, state)]
    text = "{:.2f} bytes per parameter: weight {:.2f}, gradient {:.2f}, state {:.2f}".format(*shares)
    sides = ((weights + gradients + state - offloaded, "on the device"), (offloaded, "in host memory"))
    return "; ".join([text, *(f"{size / elements:.2f} {side} ({size:,} bytes)" for size, side in sides if offloaded)])
