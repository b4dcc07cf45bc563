"""Loops whose bound is a hyperparameter: the body is read once, and the values that it changes are carried."""

from collections.abc import Callable

from sympy import Symbol

from optdsl.compiler import levels
from optdsl.compiler import operations as op
from optdsl.compiler.frontend.builder import Builder, Number
from optdsl.compiler.frontend.context import Context, Frame
from optdsl.compiler.frontend.values import Count, Unassigned, Value


def counted_loop(context: Context, frame: Frame, count: Count, names: list[str], turn: Callable[[Value], None]) -> None:
    """`names` are those that the loop assigns, and `turn` reads its body for one index."""
    builder, number = context.builder, context.semantics.number
    before = dict(frame.variables)
    first = {name: number(before[name]) for name in names if _has_value(before.get(name))}
    carried = {name: levels.broadcast(builder.level(value), levels.PER_PARAMETER) for name, value in first.items()}
    turns = _turns(builder, count)
    # A carried value can grow from a number to a matrix in the body; read it again until none does.
    while True:
        operands = (turns, *context.open_loops[-1:])
        index = builder.emit(op.LOOP_INDEX, operands, levels.PER_PARAMETER, len(builder.statements))
        carries = {name: builder.emit(op.LOOP_CARRY, (index, first[name]), carried[name], name) for name in first}
        frame.variables = before | carries
        context.open_loops.append(index)
        try:
            scaled = index if count.step == 1 else builder.apply(op.MUL, index, float(count.step))
            turn(scaled if count.start == 0.0 else builder.apply(op.ADD, count.start, scaled))
            following = {name: number(frame.variables[name]) for name in first}
        finally:
            context.open_loops.pop()
        # A size that the body only takes again must stay a size, which a carried value is not.
        for name in [name for name in first if following[name] == first[name]]:
            if builder.level(first[name]) == levels.PER_SHAPE:
                del first[name]
                names = [other for other in names if other != name]
        grown = {name: levels.broadcast(carried[name], builder.level(following[name])) for name in first}
        if grown == carried:
            break
        carried = grown

    pairs = [value for name in first for value in (carries[name], following[name])]
    loop = builder.emit(op.LOOP, (index, *pairs), levels.PER_PARAMETER)
    frame.variables.update({name: Unassigned(name) for name in names})  # the body may not run at all
    for position, name in enumerate(first):
        frame.variables[name] = builder.emit(op.LOOP_RESULT, (loop,), carried[name], position)
        for symbol in (carries[name], frame.variables[name]):
            builder.name(symbol, name, len(context.calls))


def _has_value(value: Value) -> bool:
    return value is not None and not isinstance(value, Unassigned)


def _turns(builder: Builder, count: Count) -> Number:
    for bound in (count.start, count.stop):
        if isinstance(bound, Symbol):
            is_whole = builder.apply(op.EQ, builder.apply(op.MOD, bound, 1.0), 0.0)
            builder.require(is_whole, "a loop's bound must be a whole number")
    if count.start == 0.0 and count.step == 1:
        return count.stop
    backwards = builder.apply(op.SUB, count.start, count.stop)
    return builder.apply(op.NEG, builder.apply(op.FLOORDIV, backwards, float(count.step)))
