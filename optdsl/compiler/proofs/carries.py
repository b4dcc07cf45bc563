"""How each state carries its old value into its new one. That decides which storage formats can hold it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.rule import Method, Rule, Statement
from optdsl.interface import StateKind

Decay: TypeAlias = Symbol | float | None  # a hyperparameter, a constant, or a factor that is not known
_MOST_DECAYS = 8  # of one choice. It keeps the time linear; past it the factor is not known.


class Carried(NamedTuple):
    """What a method does with the old value of one state. With no decays and no extreme, it replaces or keeps it."""

    decays: tuple[Decay, ...]  # the factors that the old value may be multiplied by: 1.0 for a plain sum
    is_extreme: bool  # a running maximum or minimum that does not decay
    follows: tuple[str, ...] = ()  # of an extreme: the other states that it is computed from


class _Path(NamedTuple):
    """One way from the old value to a later one."""

    how: Literal["kept", "extreme", "changed"]
    decay: Decay = 1.0


_Paths = frozenset[_Path]
_KEPT, _EXTREME, _UNKNOWN = _Path("kept"), _Path("extreme"), _Path("changed", None)


def state_carries(method: Method) -> dict[str, Carried]:
    """For each element or matrix state that the method computes from its own old value."""
    carries = {}
    for name, found in _paths_to_results(method, ("elements", "matrix")).items():
        decays = sorted({path.decay for path in found if path.how == "changed"}, key=str)
        if decays or _EXTREME in found:
            sources = method.ancestors(method.results[name]) if _EXTREME in found else ()
            follows = sorted({s.detail.name for s in sources if s.op is op.STATE} - {name})
            carries[name] = Carried(tuple(decays), _EXTREME in found, tuple(follows))
    return carries


def moments(rule: Rule) -> set[str]:
    """The matrix state that may be stored narrowly: oblong averages and sums, and no basis or square factor."""
    found = set()
    for method in (method for method in rule.methods if method.sizes):
        for name, carried in state_carries(method).items():
            level = method[method.inputs[name]].level
            if name in method.sizes and level.rows != level.cols and carried.decays and None not in carried.decays:
                found.add(name)
    return found


def weight_extremes(method: Method) -> list[str]:
    """State that is never narrowed itself, but is a running extreme of a distance from the weights."""
    found = _paths_to_results(method, ("rows", "cols", "scalar", "shared"))
    extremes = (name for name, paths in found.items() if _EXTREME in paths)
    return [name for name in extremes if any(_is_distance(method, s) for s in method.ancestors(method.results[name]))]


def _is_distance(method: Method, statement: Statement) -> bool:
    """A difference from the weights may be no larger than their rounding, which is lost in any other use of them."""
    return statement.op is op.SUB and any(method[arg].op is op.PARAMETER for arg in statement.args)


def _paths_to_results(method: Method, kinds: tuple[StateKind, ...]) -> dict[str, _Paths]:
    found, factors = {}, _factors(method)
    for name, old in method.inputs.items():
        if method[old].op is op.STATE and method[old].detail.kind in kinds:
            paths: dict[Symbol, _Paths] = {}
            for statement in method.ancestors(method.results[name]):
                is_old = statement.symbol == old
                paths[statement.symbol] = frozenset({_KEPT} if is_old else _through(method, statement, paths, factors))
            found[name] = paths[method.results[name]]
    return found


def _factors(method: Method) -> dict[Symbol, set[Decay]]:
    """What each value may be, as a factor."""
    factors: dict[Symbol, set[Decay]] = {}
    for statement in method.statements:
        found: set[Decay] = {None}
        if statement.op is op.CONSTANT:
            found = {float(statement.detail)}
        elif statement.op is op.QUESTION:
            found = {statement.symbol}
        elif statement.op is op.SELECT:
            found = factors[statement.args[1]] | factors[statement.args[2]]
        factors[statement.symbol] = found if len(found) <= _MOST_DECAYS else {None}
    return factors


def _through(
    method: Method, statement: Statement, paths: Mapping[Symbol, _Paths], factors: Mapping[Symbol, set[Decay]]
) -> set[_Path]:
    args, operation = statement.args, statement.op
    incoming = {path for arg in args for path in paths[arg]}
    if not incoming:
        return incoming
    if operation is op.SELECT:
        chosen = {*paths[args[1]], *paths[args[2]]}
        compares = paths[args[0]] and method[args[0]].op in (op.LT, op.LE, op.GT, op.GE)
        is_extreme = compares and set(method[args[0]].args) == set(args[1:])  # as in `where(v > top, v, top)`
        return _as_extreme(chosen) if is_extreme else chosen
    if operation in (op.MAXIMUM, op.MINIMUM):
        is_clamp = any(method[arg].level.is_host for arg in args)
        return incoming if is_clamp else _as_extreme(incoming)
    if operation in (op.ADD, op.SUB, op.NEG):
        return _scaled(frozenset(incoming), {1.0})
    if operation is op.MUL:
        return _scaled(paths[args[0]], factors[args[1]]) | _scaled(paths[args[1]], factors[args[0]])
    if operation is op.LERP and not paths[args[2]]:
        start, end, weight = args
        return _scaled(paths[start], _one_minus(method[weight], factors)) | _scaled(paths[end], factors[weight])
    return {_UNKNOWN}


def _as_extreme(paths: set[_Path]) -> set[_Path]:
    return {_EXTREME if path == _KEPT else path for path in paths}


def _scaled(paths: _Paths, factors: set[Decay]) -> set[_Path]:
    def product(a: Decay, b: Decay) -> Decay:
        return b if a == 1.0 else a if b == 1.0 else None

    return {_Path("changed", product(path.decay, factor)) for path in paths for factor in factors}


def _one_minus(weight: Statement, factors: Mapping[Symbol, set[Decay]]) -> set[Decay]:
    if weight.op is op.SUB and factors[weight.args[0]] == {1.0}:
        return factors[weight.args[1]]
    return {1 - factor if isinstance(factor, float) else None for factor in factors[weight.symbol]}
