"""What a variant of a rule must see of the model, beyond one element at a time."""

from dataclasses import dataclass

import torch

from optdsl.interface import SHAPE_FACTS
from optdsl.runtime.params import shapes
from optdsl.runtime.rule.description import Method, Rule, Values, Variant

_SHAPE = "depends on each parameter's shape"


@dataclass(frozen=True)
class Needs:
    """What some work must see. Each field says why, in words that follow its name in an error, or is empty."""

    whole_parameters: str = ""  # each tensor is one parameter, in its shape
    whole_model: str = ""  # its sums reach all parameters, on all ranks
    whole_steps: str = ""  # `step()` is called once for each step of the model
    own_gradients: str = ""  # the parameters have their gradients between steps
    own_weights: str = ""  # the parameters are the model's own


class _UnknownSize:
    """Stands for a size that flattening changes. Comparing it, or computing with it, raises TypeError."""

    def __eq__(self, other: object) -> bool:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


def find_needs(rule: Rule, method: Method, answers: Values) -> Needs:
    """The needs of one method, for a group's hyperparameters."""
    values = answers | shapes.facts(rule, method, (2,), torch.float32)
    sizes = {key: _UnknownSize() for key, fact in method.facts.items() if fact.name in SHAPE_FACTS}
    try:
        variant = method.variant_of(values | sizes)
        beyond_elements = _beyond_elements(method, variant)
    except TypeError:
        variant, beyond_elements = method.variant_of(values), _SHAPE
    sums = "takes a sum over the whole model" if any(total.when(variant) for total in method.totals) else ""
    shares = "has state that all parameters share" if method.update_shared else ""
    later = [other.name for other in rule.methods[1:] if other.takes_gradient and method.counts]
    return Needs(
        beyond_elements,
        sums,
        sums or shares,
        f"reads the gradients in {later[0]}()" if later else "",
        "puts its result in the model in eval()" if rule.has_modes else "",
    )


def _beyond_elements(method: Method, variant: Variant) -> str:
    if method.identity_slot:
        return "draws random numbers by each element's place in its parameter"
    if any(code.when(variant) for code in method.torch_codes):
        return "multiplies matrices"
    if method.needs_axes(variant):
        return "works on rows and columns"
    if method.reduces_each_parameter(variant):
        return "takes a norm, a sum or a maximum for each parameter"
    return _SHAPE if method.reads_shape(variant) else ""
