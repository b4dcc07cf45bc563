"""Loops whose bound is a hyperparameter: the body is read once, and the values that it changes are carried."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sympy import Symbol

from optdsl.compiler import levels
from optdsl.compiler import operations as op
from optdsl.compiler.diagnostics import FaultError, LimitError
from optdsl.compiler.frontend.builder import Builder, Number
from optdsl.compiler.frontend.context import Context, Frame
from optdsl.compiler.frontend.values import Clash, Count, Unassigned, Value


def counted_loop(context: Context, frame: Frame, count: Count, names: list[str], turn: Callable[[Value], None]) -> None:
    """`names` are those that the loop assigns, and `turn` reads its body for one index."""
    builder, number = context.builder, context.semantics.number
    before, clashes = dict(frame.variables), dict[str, Clash]()
    first: dict[str, Number] = {}
    for name in (name for name in names if name in before and not isinstance(before[name], Unassigned)):
        with _noting_clash(builder, clashes, name):
            first[name] = number(before[name])
    carried = {name: levels.broadcast(builder.level(value), levels.PER_PARAMETER) for name, value in first.items()}
    turns = _turns(builder, count)
    # A carried value can grow from a number to a matrix in the body, or drop out; read it again until none does.
    while True:
        operands = (turns, *context.open_loops[-1:])
        index = builder.emit(op.LOOP_INDEX, operands, levels.PER_PARAMETER, len(builder.statements))
        carries = {name: builder.emit(op.LOOP_CARRY, (index, first[name]), carried[name], name) for name in carried}
        frame.variables = before | clashes | carries
        context.open_loops.append(index)
        try:
            scaled = index if count.step == 1 else builder.apply(op.MUL, index, float(count.step))
            turn(scaled if count.start == 0.0 else builder.apply(op.ADD, count.start, scaled))
            following, grown = {}, {}
            for name in carried:
                with _noting_clash(builder, clashes, name):
                    following[name] = number(frame.variables[name])
                    grown[name] = levels.broadcast(carried[name], builder.level(following[name]))
        finally:
            context.open_loops.pop()
        if grown == carried:
            # A size that the body only takes again must stay a size, which a carried value is not.
            sizes = [n for n in grown if following[n] == first[n] and builder.level(first[n]) == levels.PER_SHAPE]
            if not sizes:
                break
            grown = {name: level for name, level in grown.items() if name not in sizes}
        carried = grown

    pairs = [value for name in carried for value in (carries[name], following[name])]
    loop = builder.emit(op.LOOP, (index, *pairs), levels.PER_PARAMETER)
    frame.variables |= {name: Unassigned(name) for name in names} | first | clashes  # the body may not run at all
    for position, name in enumerate(carried):
        frame.variables[name] = builder.emit(op.LOOP_RESULT, (loop,), carried[name], position)
        for symbol in (carries[name], frame.variables[name]):
            builder.name(symbol, name, len(context.calls))


@contextmanager
def _noting_clash(builder: Builder, clashes: dict[str, Clash], name: str) -> Iterator[None]:
    """A name that cannot be carried is a fault only if the next turn, or what follows the loop, reads it."""
    try:
        yield
    except LimitError:
        raise
    except FaultError as fault:
        clashes[name] = Clash(fault, builder.span)


def _turns(builder: Builder, count: Count) -> Number:
    for bound in (count.start, count.stop):
        if isinstance(bound, Symbol):
            is_whole = builder.apply(op.EQ, builder.apply(op.MOD, bound, 1.0), 0.0)
            builder.require(is_whole, "a loop's bound must be a whole number")
    if count.start == 0.0 and count.step == 1:
        return count.stop
    backwards = builder.apply(op.SUB, count.start, count.stop)
    return builder.apply(op.NEG, builder.apply(op.FLOORDIV, backwards, float(count.step)))
