"""Random numbers, with no state: a draw is a hash of the seed, the parameter, its count, the call and the element."""

from sympy import Symbol

from optdsl.compiler import levels
from optdsl.compiler import operations as op
from optdsl.compiler.diagnostics import FaultError, Span
from optdsl.compiler.frontend.builder import Number
from optdsl.compiler.frontend.semantics import Semantics
from optdsl.compiler.frontend.values import Setting, Value
from optdsl.compiler.levels import Domain, Level
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Hyperparameter
from optdsl.interface import DRAW_KEYS, SEED

_SEED_FACTOR = 7_368_787.0  # spreads neighbouring seeds over the keys


def default_seed(span: Span) -> Hyperparameter:
    """What a rule that draws takes, unless it has a `seed` of its own. The runtime replaces None by a number."""
    return Hyperparameter(SEED, ("number",), "int | None", True, None, span)


class Draws:
    def __init__(self, semantics: Semantics, open_loops: list[Symbol]) -> None:
        self._semantics, self._builder, self._open_loops = semantics, semantics.builder, open_loops
        self.seed: Value = Setting(default_seed(self._builder.span))
        self.calls = 0  # so far; each has numbers of its own

    def uniform(self, like: Level) -> Number:
        if self._open_loops:
            raise FaultError(Problem.NOT_IN_LOOP, what="a random draw")
        builder, key = self._builder, (*self._key(), float(self.calls))
        self.calls += 1
        if not like.is_tensor:
            return builder.emit(op.UNIFORM_NUMBER, key, levels.PER_PARAMETER)
        level = levels.broadcast(levels.matrix(like.rows, like.cols), builder.level(key[0]))
        if level.domain is Domain.ELEMENTS:
            return builder.emit(op.UNIFORM, key, level)
        return builder.emit(op.UNIFORM_MATRIX, (*key, builder.size(like.rows), builder.size(like.cols)), level)

    def _key(self) -> tuple[Symbol, Symbol]:
        """Two whole numbers that a sweep can load as float32."""
        builder, apply, keys = self._builder, self._builder.apply, float(DRAW_KEYS)
        seed = self._semantics.number(self.seed)
        is_whole = apply(op.EQ, apply(op.MOD, seed, 1.0), 0.0)
        is_exact = builder.both(apply(op.LE, 0.0, seed), apply(op.LT, seed, 2.0**53))
        builder.require(builder.both(is_whole, is_exact), "the seed must be a whole number from 0 to 2**53 - 1")
        step, identity = (builder.emit(source, (), levels.PER_PARAMETER) for source in (op.STEP, op.IDENTITY))
        seed = apply(op.FLOORDIV, seed, 1.0)  # a group's values are not checked again when they change
        run = apply(op.ADD, apply(op.MOD, seed, keys), apply(op.FLOORDIV, step, keys))
        stream = apply(op.MOD, apply(op.ADD, identity, apply(op.MUL, run, _SEED_FACTOR)), keys)
        count = apply(op.MOD, step, keys)
        for symbol, name in ((stream, "random_stream"), (count, "random_count")):
            builder.annotate(symbol, hint=name)
        return stream, count
