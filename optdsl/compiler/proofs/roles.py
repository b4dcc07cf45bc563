"""What a rule does with each element state. That decides whether the state can bear the rounding noise of four bits."""

from collections.abc import Mapping
from typing import TypeAlias

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.levels import Domain
from optdsl.compiler.proofs.carries import Decay, state_carries
from optdsl.compiler.rule import Method, Rule, Statement
from optdsl.interface import PACKED_ROLES, SLOWEST_PACKED_DECAY, Code, Role

# For each value that depends on a state: the power of the state that it goes as, or None if it goes as no one power.
_Powers: TypeAlias = dict[Symbol, float | None]

_LINEAR = (op.ADD, op.SUB, op.NEG, op.BFLOAT16, op.NARROW, op.SUM, op.TOTAL, op.TRANSPOSE)
_ROOT, _INVERSE_ROOT = 0.5, -0.5


def state_roles(rule: Rule, codes: Mapping[str, Code]) -> dict[str, Role]:
    """A role holds for all variants and hyperparameters, since it is a part of the checkpoint's format."""
    carries = [(method, state_carries(method)) for method in rule.methods]
    roles: dict[str, Role] = {}
    for name in (state.name for state in rule.states if state.kind == "elements"):
        own = [(method, found[name]) for method, found in carries if name in found]
        decays = [(method, decay) for method, carried in own for decay in carried.decays]
        if any(carried.is_extreme for _, carried in own):
            roles[name] = "extreme"
        elif not decays:
            roles[name] = "replaced"
        elif any(decay is None for _, decay in decays):
            roles[name] = "untraced"
        elif any(decay == 1.0 for _, decay in decays):
            roles[name] = "sum"
        elif codes[name] == "signed" and max(_default(rule, *each) for each in decays) > SLOWEST_PACKED_DECAY:
            roles[name] = "slow"
        else:
            roles[name] = _role_of_average(rule, name, is_signed=codes[name] == "signed")
    packed = [name for name, role in roles.items() if role in PACKED_ROLES]
    finer = [name for name in roles if name not in packed]
    return roles | {name: "divided" for name in packed if _is_divided(rule, name, finer, packed)}


def _is_divided(rule: Rule, name: str, finer: list[str], packed: list[str]) -> bool:
    """Its noise goes with its block's largest value. A packed divisor has a floor to match; a finer one has none."""
    step = rule.step
    feeding = step.ancestors(step.results[rule.parameter])

    def reached_by(names: list[str]) -> set[Symbol]:
        reached = {step.inputs[each] for each in names}
        for statement in feeding:
            if statement.level.domain is Domain.ELEMENTS and reached.intersection(statement.args):
                reached.add(statement.symbol)
        return reached

    own, unguarded = reached_by([name]), reached_by(finer) - reached_by([each for each in packed if each != name])
    reciprocals = {s.symbol for s in feeding if s.op is op.DIV and s.args[1] in unguarded}
    quotients = (s.args[0] in own for s in feeding if s.symbol in reciprocals)
    products = (own.intersection(s.args) and reciprocals.intersection(s.args) - own for s in feeding if s.op is op.MUL)
    return any(quotients) or any(products)


def _default(rule: Rule, method: Method, decay: Decay) -> float:
    if not isinstance(decay, Symbol):
        return abs(decay or 0.0)
    question = method[decay].detail
    (given,) = (each for each in rule.hyperparameters if each.name == question.hyperparameter)
    answer: float = question.answer(given.default) if given.has_default else 0.0
    return abs(answer) if answer == answer else 0.0


def _role_of_average(rule: Rule, name: str, is_signed: bool) -> Role:
    """Rounding keeps the mean of a signed value, and the mean of one over the root of an unsigned one."""
    step, kept = rule.step, 1.0 if is_signed else _INVERSE_ROOT
    powers, weights = _powers(step, name, is_signed), step.results[rule.parameter]
    feeding = {statement.symbol for statement in step.ancestors(weights)}
    others = (s.name for s in rule.states if s.name != name and s.kind != "weights" and step.inputs[s.name] in feeding)
    if any(powers.get(step.results[other], 1.0) not in (1.0, kept) for other in others):
        return "compared"
    if not is_signed and any(_cancels(step, step[symbol], powers) for symbol in powers):
        return "compared"
    if not is_signed and not {_ROOT, _INVERSE_ROOT} & {*powers.values()}:
        return "unrooted"
    if powers.get(weights, kept) != kept:
        return "reshaped"
    return "average" if is_signed else "denominator"


def _cancels(method: Method, statement: Statement, powers: _Powers) -> bool:
    """Whether something that varies is taken from the state itself, as in a variance."""
    return (
        statement.op is op.SUB and powers.get(statement.args[0]) == 1.0 and not method[statement.args[1]].level.is_host
    )


def _powers(method: Method, name: str, is_signed: bool) -> _Powers:
    powers: _Powers = {method.inputs[name]: 1.0}
    for statement in method.statements:
        if any(arg in powers for arg in statement.args):
            powers[statement.symbol] = _power_of(method, statement, powers, is_signed)
    return powers


def _power_of(method: Method, statement: Statement, powers: _Powers, is_signed: bool) -> float | None:
    operation, args = statement.op, statement.args
    found = [powers[arg] for arg in args if arg in powers]
    if (power := found[0]) is None or len(set(found)) > 1:
        return None
    if operation in _LINEAR or (operation is op.LERP and args[2] not in powers):
        return power
    if operation is op.SELECT or (operation in (op.MAXIMUM, op.MINIMUM) and not is_signed):  # a floor, such as eps
        return power
    if len(found) > 1:
        return None
    if operation in (op.MUL, op.MATMUL):
        return power
    if operation is op.DIV:
        return power if args[0] in powers else -power
    if operation is op.SQRT:
        return power * _ROOT
    if operation is op.POW and method[args[1]].op is op.CONSTANT:
        return power * float(method[args[1]].detail)
    return None
