"""Finds the storage that changes the size of a rule's steps or saves no memory, and warns of it once."""

import warnings
from collections.abc import Iterable, Iterator

import torch

from optdsl.interface import SLOWEST_PACKED_DECAY, Carry
from optdsl.runtime.options import INT4
from optdsl.runtime.params import storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.storage import Format, Stored
from optdsl.runtime.rule.description import Method, Rule, Values, active, always, never
from optdsl.runtime.rule.hyperparameters import Answers

TOLERANCE = 0.04  # the share of float32's distance by which a format may differ without a warning
HEADING = "unsuitable storage"  # in each warning, for filters
_LONG_VECTOR = 1_000_000  # elements


class StorageWarning:
    """An optimizer's one warning about its storage."""

    def __init__(self) -> None:
        self.chunks_settled = 0  # how many of the first parameters are known to have the chunks that they need
        self.is_given = False

    def check(self, method: Method, members: Iterable[Member], answers: Answers) -> None:
        """Warn of these members' formats, without reading a tensor. Call it when a method is prepared for them."""
        members = list(members)
        if self.is_given:
            return
        kinds = {(member.group, member.variant, id(member.stored)): member for member in members}.values()
        found = [text for member in kinds for text in _hazards(method, member, answers.of_group(member.group))]
        if method.counts and (vector := next(filter(_is_left_wide, members), None)):
            found.append(
                f"The state of {vector} stays in float32, because it is a vector: pass narrow_vectors=True "
                "to store it as codes."
            )
        if found:
            self.give(members[0].rule, found)

    def give(self, rule: Rule, hazards: list[str]) -> None:
        warnings.warn(f"{rule.name}: {HEADING}. {' '.join(dict.fromkeys(hazards))}", stacklevel=3)
        self.is_given = True


def _hazards(method: Method, member: Member, values: Values) -> Iterator[str]:
    written, parameter = method.stored(member.variant), member.stored[0]
    rounds_to_nearest = member.options.rounding == "nearest"  # a switch of mode always does, and that is safe
    if rounds_to_nearest and method.counts and _is_narrow(parameter.format):
        yield (
            f"Weights in {parameter.format} lose every update below half their spacing: "
            'pass rounding="stochastic" or rounding="kahan".'
        )
    if parameter.format.rounding == "stochastic":
        for name in active(method.weight_extremes, member.variant):
            yield (
                f"The state '{name}' is a running extreme that is measured on the weights, so it keeps the peaks of "
                'their rounding noise, which changes the size of the steps: pass rounding="kahan".'
            )
    for stored in member.stored[1:]:
        is_weights = member.rule.states[stored.name].kind == "weights"
        if stored.name in written and not is_weights and _is_narrow(stored.format):
            carry = method.carries.get(stored.name, Carry())
            yield from _state_hazards(member, stored, carry, values, rounds_to_nearest)
    if method.counts and member.options.state_dtype is INT4:
        yield from _four_bit_hazards(method, member, values)
    yield from _limit_hazards(method, member)


def _state_hazards(member: Member, stored: Stored, carry: Carry, values: Values, to_nearest: bool) -> Iterator[str]:
    form, state = stored.format, f"The state '{stored.name}' in {stored.format}"
    if form.dtype is torch.float16 and member.rule.states[stored.name].code != "signed":
        yield f"{state} underflows for ordinary gradients: pass state_dtype=torch.float32."
    elif form.rounding == "stochastic" and carry.is_extreme:
        yield (
            f"{state} is a running extreme, which keeps the peaks of the rounding noise and so changes the size "
            "of the steps: pass state_dtype=torch.float32."
        )
    elif form.rounding == "nearest" and to_nearest and _stalls(form, carry, values):
        # Beside a running extreme, stochastic rounding would trade this fault for the one above.
        has_extreme = any(_is_extreme(member, other) for other in member.stored[1:])
        cure = "state_dtype=torch.float32" if has_extreme else 'rounding="stochastic" or state_dtype=torch.float32'
        yield f"{state} stalls under rounding to nearest, which changes the size of the steps: pass {cure}."


def _four_bit_hazards(method: Method, member: Member, values: Values) -> Iterator[str]:
    for stored in member.stored[1:]:
        form, role = stored.format, member.rule.states[stored.name].role
        if form.is_packed and role == "reshaped":
            yield (
                f"The state '{stored.name}' in {form} goes through a sign, a norm or the like, where its rounding "
                "noise does not average out and can shorten the steps: pass state_dtype=torch.int8."
            )
        elif form.is_packed and role == "average" and (carry := method.carries.get(stored.name)):
            decays = (values[each] if isinstance(each, str) else each for each in carry.decays)
            if any(isinstance(decay, float) and abs(decay) > SLOWEST_PACKED_DECAY for decay in decays):
                yield (
                    f"The state '{stored.name}' in {form} keeps more than {SLOWEST_PACKED_DECAY} of its past, "
                    "so rounding noise outgrows it: pass state_dtype=torch.int8."
                )


def _is_extreme(member: Member, stored: Stored) -> bool:
    carries = (method.carries.get(stored.name) for method in member.rule.methods)
    return any(carry.is_extreme for carry in carries if carry)


def _stalls(form: Format, carry: Carry, values: Values) -> bool:
    """An average that keeps the share `decay` stops moving `eps / 2 / (1 - decay)` short of its target."""
    for entry in carry.decays:
        decay = values[entry] if isinstance(entry, str) else entry
        if not isinstance(decay, float) or form.limit("eps") / 2 > TOLERANCE * (1 - abs(decay)):
            return True  # also for a tensor, which must not be read
    return False


def _limit_hazards(method: Method, member: Member) -> Iterator[str]:
    """The warnings for a rule that computes with `finfo(x).eps`, and so takes other steps in each format."""
    for key, fact in method.facts.items():
        if fact.name not in ("eps", "tiny") or member.facts[key] <= getattr(torch.finfo(torch.float32), fact.name):
            continue
        if method.reads_limits.get(key, never if fact.state else always)(member.variant):
            name = fact.state or member.rule.parameter
            cure = "pass state_dtype=torch.float32" if fact.state else "use float32 weights, or a constant in the rule"
            yield (
                f"The rule computes with finfo({name}).{fact.name}, which is {member.facts[key]:.2g} in this format, "
                f"so its steps can differ from float32's: {cure}."
            )


def _is_narrow(form: Format) -> bool:
    return form.dtype.itemsize <= 2


def _is_left_wide(member: Member) -> bool:
    """Whether it is a long vector whose state `narrow_vectors` would code."""
    if len(member.shape) != 1 or member.shape[0] < _LONG_VECTOR or member.options.narrow_vectors:
        return False
    asked = member.shape, member.dtype, member.sharding, member.options._replace(narrow_vectors=True)
    swept = (stored for stored in member.stored[1:] if stored.is_swept)
    return any(storage.stored_state(member.rule, stored.name, *asked).format.code for stored in swept)
