"""Refuses default options where they would make a step wrong, and the right ones cannot be known."""

from collections.abc import Iterable

from optdsl.runtime.params import strides
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Method, active


class MissingOptionError(ValueError):
    """A parameter cannot step until its group has an option, which the message names."""


def refuse_defaults(method: Method, members: Iterable[Member], chunks_settled: int) -> None:
    """Raise for a member that lacks an option. The first `chunks_settled` are known to have the chunks they need."""
    members = list(members)
    for member in members:
        if "step" in member.new and member.index >= chunks_settled:  # a run that has begun goes on as it began
            refuse_flattened_stack(method, member)
        if member.options.rounding is None and member.dtype.itemsize == 2:
            _refuse_noisy_weights(method, member)
    if members and members[0].rule.has_modes:
        sharing = [(member.local_param, member.label) for member in members if member.shares_memory]
        strides.refuse_common_elements(members[0].rule.name, sharing)


def refuse_flattened_stack(method: Method, member: Member) -> None:
    """A stack of experts and the filters of a 1-D convolution both have three axes."""
    rule = member.rule
    if not rule.matrix_view or len(member.shape) != 3 or 1 in member.shape or member.options.chunks is not None:
        return
    if "chunks" not in rule.group_keys and any(code.when(member.variant) for code in method.torch_codes):
        raise MissingOptionError(
            f"{rule.name}: {member} has three axes. If it is a stack of matrices, such as experts, give its group "
            'chunks="each". If it is a convolution, and so one matrix, give it chunks=1. '
            "create_optimizer tells the two apart by their modules"
        )


def _refuse_noisy_weights(method: Method, member: Member) -> None:
    """Refuse 16-bit weights whose noise a state would keep. Kahan rounding adds state, so it cannot be the default."""
    if extremes := active(method.weight_extremes, member.variant):
        raise MissingOptionError(
            f"{member.rule.name}: {member} is {member.dtype}, and the state '{extremes[0]}' is a running extreme of "
            'a distance from the weights, which any rounding to 16 bits distorts: pass rounding="kahan" to the class, '
            "or keep the weights in float32"
        )
