"""Reads each rule of a file, or a definition from a running process, into a Rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from optdsl.compiler.diagnostics import Diagnostic, Span, SpecError, diagnose
from optdsl.compiler.frontend.carried import carried_spec
from optdsl.compiler.frontend.composition import joined_docstring, read_part
from optdsl.compiler.frontend.context import Context
from optdsl.compiler.frontend.definitions import BARE, Decoration, Definition, statement_definitions
from optdsl.compiler.frontend.draws import default_seed
from optdsl.compiler.frontend.file_scope import Files
from optdsl.compiler.frontend.inference import infer_states
from optdsl.compiler.frontend.live_scope import live_function
from optdsl.compiler.frontend.methods import read_method
from optdsl.compiler.frontend.parts import Part, further_methods, step_of
from optdsl.compiler.frontend.signature import check_arguments
from optdsl.compiler.frontend.values import Function
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Rule
from optdsl.interface import OPTIONS, SEED

# What an optimizer already has, and a further method would replace.
_TAKEN_METHODS = (
    *("step", "zero_grad", "state", "defaults", "param_groups", "state_dict", "load_state_dict", "add_param_group"),
    *("explain", "functional", "method", "extra_repr", "backends_used", "grad_norm", "profile_hook_step"),
)


def parse_file(path: Path, files: Files) -> list[Rule]:
    """Raises `SpecError` with every fault of the file. A file of helpers or modifiers has no rules."""
    scope = files.open(path)
    rules, faults = [], list[Diagnostic]()
    for node in scope.source.tree.body:
        try:
            found = [parse_definition(each, name) for name, each in statement_definitions(node, scope) if each.is_rule]
            rules += [replace(rule, place=scope.source.name_span(node)) for rule in found]
        except SpecError as error:
            faults += error.diagnostics
    if faults:
        raise SpecError(faults)
    return rules


def parse_function(
    function: Callable[..., Any], decoration: Decoration = BARE, methods: Sequence[Callable[..., Any]] = ()
) -> Rule:
    return parse_definition(Definition(live_function(function), decoration, tuple(map(live_function, methods))))


def parse_definition(definition: Definition, name: str = "") -> Rule:
    """Without a `name`, the class is called after its parts, outermost first."""
    # Each base is read alone first, so that its own faults are not put down to the modifier.
    innermost = [parse_definition(each) for each in definition.walk() if definition.bases and not each.bases]
    faults: list[Diagnostic] = []
    whole = read_part(definition, faults)
    rule = _read_rule(whole, name or "".join(filter(lambda c: c not in "(), ", definition.title)), faults)
    if definition.bases:
        sources = dict.fromkeys(each.function.scope.source.quote(each.function.node) for each in definition.walk())
        step = replace(rule.step, docstring=joined_docstring(whole), source="\n\n".join(sources))
        rule = replace(rule, methods=(step, *rule.methods[1:]), base=innermost[0])
    return rule


def _read_rule(whole: Part, name: str, faults: list[Diagnostic]) -> Rule:
    definition, step, signature = whole.definition, step_of(whole), whole.signature
    span, positional = definition.function.span(), definition.decoration.positional
    if name.startswith("_"):
        faults.append(diagnose(Problem.BAD_NAME, span, name=name, what="a rule", advice="start it with a letter"))
    own = [hyperparameter.name for hyperparameter in signature.hyperparameters]
    for position, option in enumerate(positional):
        if option not in OPTIONS or option in (*own, *positional[:position]):
            reason = f"'{option}' is not one of the options left to this rule: {', '.join(OPTIONS)}"
            faults.append(diagnose(Problem.DECORATOR, span, reason=reason))
    bodies, places, context = [step], dict[str, Span](), Context(span)
    for body in further_methods(step):
        faults += _check_method_name(body.function, places)
        bodies += [body] * check_arguments(body.function, context)
    faults += context.faults
    try:
        signature, shapes = infer_states(bodies, signature)
    except SpecError as error:
        raise SpecError([*faults, *error.diagnostics]) from None
    methods = []
    for place, body in enumerate(bodies):
        try:
            methods.append(read_method(body.function.node.name if place else "step", body, signature, shapes, place))
        except SpecError as error:
            faults += error.diagnostics
    if faults:
        raise SpecError(faults)
    rule = Rule(
        name=name,
        title=definition.title,
        place=span,
        spec=carried_spec(definition),
        parameter=signature.parameter,
        gradient=signature.gradient,
        matrix_view=signature.matrix_view,
        states=signature.states,
        hyperparameters=signature.hyperparameters,
        positional_options=positional,
        methods=tuple(methods),
        sparse_unless=definition.decoration.sparse_unless,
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
