"""Finds the rules of a file, or takes a running function, and reads each into a Rule."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from optdsl.compiler.diagnostics import Diagnostic, FaultError, Span, SpecError, diagnose
from optdsl.compiler.frontend.context import Context
from optdsl.compiler.frontend.draws import SEED, default_seed
from optdsl.compiler.frontend.file_scope import Files, FileScope
from optdsl.compiler.frontend.inference import infer_states
from optdsl.compiler.frontend.live_scope import live_function
from optdsl.compiler.frontend.methods import read_method
from optdsl.compiler.frontend.signature import check_arguments, move_hyperparameters, read_signature
from optdsl.compiler.frontend.values import Builtin, Function
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Rule
from optdsl.interface import OPTIONS

# What an optimizer already has, and a further method would replace.
_TAKEN_METHODS = (
    *("step", "zero_grad", "state", "defaults", "param_groups", "state_dict", "load_state_dict", "add_param_group"),
    *("explain", "functional", "method", "extra_repr", "backends_used", "grad_norm", "profile_hook_step"),
)


class Decoration(NamedTuple):
    """The arguments of `@rule`."""

    positional: tuple[str, ...] = ()
    sparse_unless: tuple[str, ...] | None = None


_BARE = Decoration()


def parse_file(path: Path, files: Files) -> list[Rule]:
    """Raises `SpecError` with every fault of the file. A file of helpers has no rules."""
    scope = files.open(path)
    faults: list[Diagnostic] = []
    found: list[tuple[Function, Decoration, list[Function]]] = []
    for node in scope.source.tree.body:
        for decorator in node.decorator_list if isinstance(node, ast.FunctionDef) else ():
            assert isinstance(node, ast.FunctionDef)
            function = Function(node, scope)
            try:
                if _is_rule(decorator, scope):
                    found.append((function, _decoration(decorator), []))
                elif isinstance(decorator, ast.Attribute) and decorator.attr == "method":
                    owners = [methods for rule, _, methods in found if rule.node.name == ast.unparse(decorator.value)]
                    if not owners:
                        raise FaultError(Problem.DECORATOR, reason="a method follows its rule, in the same file")
                    owners[-1].append(function)
            except FaultError as fault:
                faults.append(diagnose(fault.problem, function.span(decorator), **fault.fields))
    rules = []
    for function, decoration, methods in found:
        try:
            with scope.seen_from(function.node):
                rules.append(_read_rule(function, decoration, methods))
        except SpecError as error:
            faults += error.diagnostics
    if faults:
        raise SpecError(faults)
    return rules


def parse_function(
    function: Callable[..., Any], decoration: Decoration = _BARE, methods: Sequence[Callable[..., Any]] = ()
) -> Rule:
    return _read_rule(live_function(function), decoration, [live_function(method) for method in methods])


def _is_rule(decorator: ast.expr, scope: FileScope) -> bool:
    match decorator.func if isinstance(decorator, ast.Call) else decorator:
        case ast.Name(id="rule") | ast.Attribute(attr="rule"):
            return True
        case ast.Name(id=name):
            try:
                return bool(scope.lookup(name) == Builtin("rule"))
            except FaultError:  # someone else's decorator, on a function that is no rule
                return False
    return False


def _decoration(decorator: ast.expr) -> Decoration:
    arguments = decorator.keywords if isinstance(decorator, ast.Call) else []
    given: dict[str, tuple[str, ...]] = {}
    for argument in arguments:
        match argument:
            case ast.keyword(arg=str(name), value=ast.Constant(value=str(item))):
                given[name] = (item,)
            case ast.keyword(arg=str(name), value=ast.List(elts=items) | ast.Tuple(elts=items)):
                given[name] = tuple(str(i.value) if isinstance(i, ast.Constant) else ast.unparse(i) for i in items)
    if getattr(decorator, "args", ()) or len(given.keys() & Decoration._fields) < len(arguments):
        reason = "`rule` takes only `positional=`, a list of option names, and `sparse_unless=`, one of hyperparameters"
        raise FaultError(Problem.DECORATOR, reason=reason)
    return Decoration(**given)


def _read_rule(function: Function, decoration: Decoration, further: list[Function]) -> Rule:
    positional = decoration.positional
    context = Context(function.span())
    function = move_hyperparameters(function, further, context)
    signature = read_signature(function, context)
    faults, name = context.faults, function.node.name
    if len(function.node.decorator_list) > 1:
        reason = "a rule has no other decorator: it never runs as Python, and records no gradients"
        faults.append(diagnose(Problem.DECORATOR, function.span(), reason=reason))
    if name.startswith("_"):
        faults.append(
            diagnose(Problem.BAD_NAME, function.span(), name=name, what="a rule", advice="start it with a letter")
        )
    if signature is None:
        raise SpecError(faults)
    own = [hyperparameter.name for hyperparameter in signature.hyperparameters]
    for position, option in enumerate(positional):
        if option not in OPTIONS or option in (*own, *positional[:position]):
            reason = f"'{option}' is not one of the options left to this rule: {', '.join(OPTIONS)}"
            faults.append(diagnose(Problem.DECORATOR, function.span(), reason=reason))
    places: dict[str, Span] = {}
    for method in further:
        faults += _check_method_name(method, places)
    bodies, methods = [function, *(method for method in further if check_arguments(method, context))], []
    try:
        signature, shapes = infer_states(bodies, signature)
    except SpecError as error:
        raise SpecError([*faults, *error.diagnostics]) from None
    for place, body in enumerate(bodies):
        try:
            methods.append(read_method(body.node.name if place else "step", body, signature, shapes, place))
        except SpecError as error:
            faults += error.diagnostics
    if faults:
        raise SpecError(faults)
    rule = Rule(
        name=name,
        parameter=signature.parameter,
        gradient=signature.gradient,
        matrix_view=signature.matrix_view,
        states=signature.states,
        hyperparameters=signature.hyperparameters,
        positional_options=positional,
        methods=tuple(methods),
        sparse_unless=decoration.sparse_unless,
    )
    return _with_seed(rule) if rule.draws and SEED not in own else rule


def _with_seed(rule: Rule) -> Rule:
    if taken := next((state for state in rule.states if state.name == SEED), None):
        advice = "a rule that draws random numbers takes a hyperparameter of that name; rename the state"
        raise SpecError([diagnose(Problem.BAD_NAME, taken.span, name=SEED, what="state", advice=advice)])
    return replace(rule, hyperparameters=(*rule.hyperparameters, default_seed(rule.step.span)))


def _check_method_name(method: Function, places: dict[str, Span]) -> list[Diagnostic]:
    name, span = method.node.name, method.span()
    if name in _TAKEN_METHODS or name.startswith(("_", "register_")):
        return [
            diagnose(Problem.BAD_NAME, span, name=name, what="a method", advice="optimizers keep that name; rename it")
        ]
    if (other := places.setdefault(name, span)) is not span:
        return [diagnose(Problem.DUPLICATE, span, what=f"the method '{name}'", place=f"{other.path}:{other.line}")]
    return []
