"""Finds the shapes of `Inferred` state, by reading the rule with those axes left open until no more are learnt."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sympy import Symbol

from optdsl.compiler import levels
from optdsl.compiler.diagnostics import Diagnostic, SpecError
from optdsl.compiler.frontend.builder import Builder
from optdsl.compiler.frontend.methods import Shapes, read_body
from optdsl.compiler.frontend.parts import Body, Signature
from optdsl.compiler.levels import Axis, Domain, Either, Extent, Level
from optdsl.interface import StateKind

_KINDS: Mapping[Domain | None, StateKind] = {
    Domain.ELEMENTS: "elements",
    Domain.ROWS: "rows",
    Domain.COLS: "cols",
    Domain.LEAD: "scalar",
    None: "matrix",
}


def infer_states(bodies: Sequence[Body], signature: Signature) -> tuple[Signature, Shapes]:
    """State that lines up with the parameter gets the kind that its author could have written. The rest is "matrix"."""
    names = [state.name for state in signature.states if state.kind == "matrix"]
    shapes = Shapes(Builder(bodies[0].function.span()), dict.fromkeys(names, levels.matrix(Axis.ANY, Axis.ANY)))
    before = None
    while names and shapes.by_name != before:
        before = dict(shapes.by_name)
        faults = [fault for body in bodies for fault in _learn(body, signature, shapes)]
        if faults:  # open axes fit anything, so these are not their doing
            raise SpecError(faults)
    for name, level in shapes.by_name.items():
        shapes.by_name[name] = levels.matrix(_closed(level.rows), _closed(level.cols))
    kinds = {name: _KINDS[level.domain] for name, level in shapes.by_name.items()}
    states = tuple(replace(state, kind=kinds.get(state.name, state.kind)) for state in signature.states)
    return replace(signature, states=states), shapes


def _learn(body: Body, signature: Signature, shapes: Shapes) -> list[Diagnostic]:
    context, stores = read_body(body, signature, shapes)
    for store in stores:
        if store.name in shapes.by_name and isinstance(store.value, Symbol):
            found = shapes.builder.carry_over(context.builder.level(store.value), context.builder)
            shapes.by_name[store.name] = _narrowed(shapes.by_name[store.name], found)
    return context.faults


def _narrowed(known: Level, found: Level) -> Level:
    """What does not fit is left for the last reading, which reports it at the assignment."""
    pairs = (known.rows, found.rows), (known.cols, found.cols)
    return levels.matrix(*(levels.common(old, new, stretches=True) or old for old, new in pairs))


def _closed(extent: Extent) -> Extent:
    """An axis that nothing has shown has length 1, or that of the variants which do store something."""
    if not isinstance(extent, Either):
        return Axis.ONE if extent is Axis.ANY else extent
    sides = [_closed(side) for side in (extent.if_true, extent.if_false)]
    return levels.either(extent.condition, *(Level(rows=side) for side in sides)).rows
