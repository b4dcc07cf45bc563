"""What a variant of a rule must see of the model, beyond one element at a time."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from optdsl.runtime.backend.frame import Frame
from optdsl.runtime.params import shapes
from optdsl.runtime.rule.description import IsNew, Method, Rule, Values, Variant

_SHAPE_FACTS = ("ndim", "numel", "shape", "lead", "rows", "cols")
_FLAT = (2,)


@dataclass(frozen=True)
class Needs:
    """What some work must see. Each field says why, in words that follow its name in an error, or is empty."""

    whole_parameters: str = ""  # each tensor is one parameter, in its shape
    whole_model: str = ""  # its sums reach all parameters, on all ranks
    whole_steps: str = ""  # `step()` is called once for each step of the model
    own_gradients: str = ""  # the parameters have their gradients between steps
    own_weights: str = ""  # the parameters are the model's own


class _Unknown:
    """Stands for a number that flattening changes. Any use of it raises."""

    def __eq__(self, other: object) -> bool:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


class _PartialSum(_Unknown):
    """Stands for a sum over a piece of the model. It allows only what commutes with adding up the pieces."""

    requires_grad = False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, operands: Any, options: Any = None) -> "_PartialSum":
        first, second = operands[:2] if len(operands) == 2 else (None, None)
        if function.__name__ in ("mul", "div") and isinstance(first, cls):
            return first * second
        if function.__name__ == "mul" and isinstance(second, cls):
            return second * first
        raise TypeError

    def __add__(self, other: object) -> "_PartialSum":
        if not isinstance(other, _PartialSum):
            raise TypeError
        return self

    def __mul__(self, other: object) -> "_PartialSum":
        if isinstance(other, _Unknown) or getattr(other, "ndim", 0) > 0:
            raise TypeError
        return self

    def __neg__(self) -> "_PartialSum":
        return self

    __sub__ = __add__
    __rmul__ = __truediv__ = __mul__


class RuleNeeds:
    """Finds the needs of one method for a group's hyperparameters, once for each variant."""

    def __init__(self, rule: Rule, method: Method) -> None:
        self._rule, self._method = rule, method
        self._unknown_shape = {key: _Unknown() for key, fact in method.facts.items() if fact.name in _SHAPE_FACTS}
        self._known: dict[tuple[Variant, bool], Needs] = {}

    def of(self, answers: Values) -> Needs:
        values = answers | shapes.facts(self._rule, self._method, _FLAT, torch.float32)
        try:
            key = self._method.variant_of(values | self._unknown_shape), False
        except TypeError:
            key = self._method.variant_of(values), True
        if key not in self._known:
            self._known[key] = self._find(values, *key)
        return self._known[key]

    def _find(self, values: Values, variant: Variant, shape_picks_variant: bool) -> Needs:
        rule, method = self._rule, self._method
        sums = "takes a sum over the whole model" if any(total.when(variant) for total in method.totals) else ""
        shares = "has state that all parameters share" if method.update_shared else ""
        later = [other.name for other in rule.methods[1:] if other.takes_gradient and method.counts]
        return Needs(
            "depends on each parameter's shape" if shape_picks_variant else self._beyond_elements(values, variant),
            sums,
            sums or shares,
            f"reads the gradients in {later[0]}()" if later else "",
            "puts its result in the model in eval()" if rule.has_modes else "",
        )

    def _beyond_elements(self, values: Values, variant: Variant) -> str:
        method = self._method
        if method.identity_slot:
            return "draws random numbers by each element's place in its parameter"
        if any(code.when(variant) for code in method.torch_codes):
            return "multiplies matrices"
        if method.needs_axes(variant):
            return "works on rows and columns"
        reductions = [each for sweep in method.sweeps for each in sweep.reductions if each.when(variant)]
        sums = {each.key for each in reductions if each.operation == "sum"}
        # Sums that only add up to a total give the same total however the model is cut, as a dot product does.
        if reductions or any(total.when(variant) for total in method.totals):
            is_linear = len(sums) == len(reductions) and self._runs(values, variant, sums)
            if not is_linear:
                return "takes a norm, a sum or a maximum for each parameter"
        if self._unknown_shape and not self._runs(values | self._unknown_shape, variant, sums):
            return "depends on each parameter's shape"
        return ""

    def _runs(self, values: Values, variant: Variant, sums: set[str]) -> bool:
        """Whether the eager function gets by without the unknown values, and with `sums` over pieces."""
        method, number = self._method, torch.ones((), dtype=torch.float64, device="cpu")
        vector = number.expand(shapes.viewed(_FLAT, self._rule.matrix_view))
        # On Python's numbers a selection would drop the side that these values do not take, and hide a use there.
        values = {key: number if isinstance(value, float) else value for key, value in values.items()}
        sources = {**method.numbers, **method.slots}
        values |= {key: number.bool() for key, source in sources.items() if isinstance(source, IsNew)}
        states: dict[str, Any] = defaultdict(lambda: vector)
        states |= {name: number for name, state in self._rule.states.items() if state.kind == "scalar"}
        frame = Frame(values, tuple(vector.shape), number.dtype, number.device, vector, vector, number, states)
        stages = method.update(variant, frame)
        try:
            for stage in method.stages:
                next(stages)
                values |= {key: _PartialSum() for key in sums & values.keys()}
                if not all(isinstance(values[t.term], _PartialSum) for t in stage.totals if t.when(variant)):
                    return False
        except (TypeError, AttributeError, RuntimeError, ValueError):  # torch and Python refuse a stranger in many ways
            return False
        return not any(isinstance(result, _Unknown) for result in (frame.new_parameter, *frame.new.values()))
