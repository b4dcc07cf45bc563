"""Bounds the scratch of rules with matrix products, by stepping their parameters a few at a time.

Torch code takes its inputs from scratch and leaves its results there, so scratch is as large as the parameters that
are in flight. A wave is a set of parameters that goes through all stages before the next one starts.
"""

import math
from operator import attrgetter

from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Method

WAVE_ELEMENTS = 1 << 23  # on each rank, unless one parameter has more
# On a CPU, `malloc` maps larger scratch afresh each time, at the price of a fault for each page.
CPU_WAVE_ELEMENTS = 1 << 21


def assign_waves(method: Method, members: list[Member]) -> None:
    """Set each member's wave. Only whole shapes decide, so all ranks agree, whichever parameters have gradients."""
    if method.totals:  # a total needs all parameters at once
        return
    codes = method.torch_codes
    multiplied = [m for m in members if codes and not m.is_dormant and any(code.when(m.variant) for code in codes)]
    # Room for the largest on each rank, or sharded ranks would wait for the one that owns it.
    owned = (member for member in multiplied if member.sharding and not member.chunking)
    room = max([WAVE_ELEMENTS, *map(_elements, owned)])
    if all(member.device.type == "cpu" and not member.sharding for member in members):  # no collectives to save
        room = min(room, CPU_WAVE_ELEMENTS)
    wave, used = 0, 0.0
    for member in sorted(multiplied, key=attrgetter("shape")):
        share = _elements(member) / (member.sharding.shard_count if member.sharding else 1)
        if used and used + share > room:
            wave, used = wave + 1, 0.0
        member.wave, used = wave, used + share
    for member in members:
        if member.gathers_chunks:  # with no other collective in their wave, these are gathered one at a time
            member.wave = wave + 1


def _elements(member: Member) -> int:
    """The elements that a member has in flight. They include new matrix state, which waits for the last stage."""
    return member.numel + sum(math.prod(stored.shape or ()) for stored in member.stored if not stored.is_swept)
