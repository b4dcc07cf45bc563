"""Joins the signatures and docstrings of a modifier and its bases, and refuses a pair that cannot work."""

import ast
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from optdsl.compiler import limits
from optdsl.compiler.diagnostics import Diagnostic, FaultError, Span, SpecError, diagnose
from optdsl.compiler.docstrings import Docstring, read_docstring
from optdsl.compiler.frontend.context import Context
from optdsl.compiler.frontend.definitions import Definition, calls_of
from optdsl.compiler.frontend.parts import SHARED_BY_BASES, Base, Part, Signature
from optdsl.compiler.frontend.signature import check_state_name, move_hyperparameters, read_signature, with_kinds
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Hyperparameter, State
from optdsl.interface import kind_of

_DOCSTRING_WIDTH = 116


def read_part(definition: Definition, faults: list[Diagnostic]) -> Part:
    """Adds to `faults`. It raises them if the bodies cannot be read without more of them."""
    context = Context(definition.function.span())
    function = move_hyperparameters(definition.function, list(definition.methods), context)
    definition, arguments = replace(definition, function=function), definition.base_arguments
    own = read_signature(function, context, arguments)
    faults += context.faults
    if len(function.node.decorator_list) > 1:
        reason = "a rule has no other decorator: it never runs as Python, and records no gradients"
        faults.append(diagnose(Problem.DECORATOR, function.span(), reason=reason))
    if own is None or len(arguments) != len(definition.bases):
        raise SpecError(faults)
    if not arguments:
        return Part(definition, own, own)
    bases = {
        name: Base(name, read_part(base, faults), f"{name}_" * bool(place), tuple(calls_of(name, function.node)))
        for place, (name, base) in enumerate(zip(arguments, definition.bases, strict=True))
    }
    part = Part(definition, own, _joined(own, list(bases.values())), bases)
    if refusals := [
        *_missing_hyperparameters(part),
        *_clashes(part),
        *_merged_by_prefix(part),
        *_conditional_calls(part),
    ]:
        raise SpecError([*faults, *refusals])
    return part


def _joined(own: Signature, bases: list[Base]) -> Signature:
    states = [replace(state, name=base.prefix + state.name) for base in bases for state in base.part.signature.states]
    declared = {hyperparameter.name: hyperparameter for hyperparameter in own.hyperparameters}
    taken: dict[str, Hyperparameter] = {}
    for base in bases:
        for theirs in base.part.signature.hyperparameters:
            name = base.outer_name(theirs.name)
            if name in declared or len(base.overrides(theirs.name)) < len(base.calls):
                taken.setdefault(name, replace(theirs, name=name))
    for name, mine in declared.items():
        if name not in taken:
            taken[name] = mine
        elif mine.has_default:
            taken[name] = with_kinds(mine, {*taken[name].kinds, kind_of(mine.default)})
    matrix_view = own.matrix_view or any(base.part.signature.matrix_view for base in bases)
    return Signature(own.parameter, own.gradient, matrix_view, (*states, *own.states), tuple(taken.values()))


def _missing_hyperparameters(part: Part) -> Iterator[Diagnostic]:
    function, offered = part.definition.function, set[str]()

    def lacks(base: Base, name: str, span: Span) -> Diagnostic:
        choices = ", ".join(own.name for own in base.part.signature.hyperparameters) or "none"
        titles = {"modifier": function.node.name, "base": base.part.definition.title}
        return diagnose(Problem.BASE_LACKS, span, name=name, choices=choices, **titles)

    for base in part.bases.values():
        names = [own.name for own in base.part.signature.hyperparameters]
        offered.update(map(base.outer_name, names))
        for keyword in (keyword for call in base.calls for keyword in call.keywords):
            if keyword.arg and keyword.arg not in names:
                offered.add(keyword.arg)  # once is enough
                yield lacks(base, keyword.arg, function.span(keyword))
    for own in part.own.hyperparameters:
        if not own.has_default and own.name not in offered:
            yield lacks(next(iter(part.bases.values())), own.name, own.span)


def _clashes(part: Part) -> Iterator[Diagnostic]:
    """Each is shown in the modifier, since its author or its user is the one who can act."""
    function, whole = part.definition.function, part.signature
    args = function.node.args
    places = {arg.arg: function.span(arg) for arg in (*args.posonlyargs, *args.args)}
    if len(whole.states) + len(whole.hyperparameters) + 2 > limits.ARGUMENTS:
        what, advice = f"the number of arguments of {part.definition.title}", "group numbers in tuples"
        yield diagnose(Problem.TOO_LARGE, function.span(), what=what, limit=limits.ARGUMENTS, advice=advice)

    owners = dict.fromkeys((whole.parameter, whole.gradient), function.node.name)
    claims: list[tuple[State, str, Span]] = [
        (replace(state, name=base.prefix + state.name), base.part.definition.title, places[base.argument])
        for base in part.bases.values()
        for state in base.part.signature.states
    ]
    for state, owner, span in (*claims, *((state, function.node.name, state.span) for state in part.own.states)):
        if state.name in owners:
            yield diagnose(Problem.STATE_TWICE, span, name=state.name, first=owners[state.name], second=owner)
        elif state.kind == "shared" and any(own.name == state.name for own in whole.hyperparameters):
            advice = f"{part.definition.title} has a hyperparameter of that name, and both are keys of a group"
            yield diagnose(Problem.BAD_NAME, span, name=state.name, what="Shared state", advice=advice)
        owners[state.name] = owner
        try:
            check_state_name(state, [other.name for other in whole.states])
        except FaultError as fault:
            yield diagnose(fault.problem, span, **fault.fields)

    methods = [
        (method.node.name, owner.function.node.name, places[base.argument])
        for base in part.bases.values()
        for owner in base.part.definition.walk()
        for method in owner.methods
    ]
    found: dict[str, str] = {}
    for name, owner, span in (
        *methods,
        *((m.node.name, function.node.name, m.span()) for m in part.definition.methods),
    ):
        if name in found:
            yield diagnose(Problem.METHOD_TWICE, span, name=name, first=found[name], second=owner)
        found[name] = owner


def _merged_by_prefix(part: Part) -> Iterator[Diagnostic]:
    """A later base's hyperparameter must not become one with an earlier base's, as under the same modifier twice."""
    taken, owners = {own.name for own in part.signature.hyperparameters}, dict[str, Base]()
    for base in part.bases.values():
        for name in (base.outer_name(own.name) for own in base.part.signature.hyperparameters):
            if name in taken and name != SHARED_BY_BASES and owners.setdefault(name, base) is not base:
                advice = f"{owners[name].part.definition.title} has it already; give the bases' arguments other names"
                what, span = (
                    f"a hyperparameter of {base.part.definition.title}",
                    part.definition.function.span(base.calls[0]),
                )
                yield diagnose(Problem.BAD_NAME, span, name=name, what=what, advice=advice)


def _conditional_calls(part: Part) -> Iterator[Diagnostic]:
    """Only a statement's branches are joined with the state that a call advances."""
    function = part.definition.function
    for node in ast.walk(function.node):
        if isinstance(node, ast.IfExp | ast.BoolOp):
            for call in (call for name in part.bases for call in calls_of(name, node)):
                what, advice = "calling a base inside `a if c else b`, `and` or `or`", "use an `if` statement"
                yield diagnose(Problem.UNSUPPORTED, function.span(call), what=what, advice=advice)


def joined_docstring(part: Part) -> str:
    """Each part's summary, and the meanings of the hyperparameters that the whole takes."""
    about = _about(part)
    summaries = {each.function.node.name: _own(each).summary for each in reversed(list(part.definition.walk()))}
    arguments = [f"{name}: {meaning}" for name, meaning in about.arguments.items()]
    sections = [
        _filled(f"{part.definition.title}. {about.summary}", ""),
        "\n".join(_filled(f"{name}: {summary}", "", 4) for name, summary in list(summaries.items())[1:] if summary),
        "\n".join(("Args:", *(_filled(argument, "    ", 4) for argument in arguments))) * bool(arguments),
        f"Reference:\n{_filled(about.reference, '    ')}" * bool(about.reference),
    ]
    return "\n\n".join(filter(None, sections))


def _filled(text: str, indent: str, hanging: int = 0) -> str:
    return textwrap.fill(text, _DOCSTRING_WIDTH, initial_indent=indent, subsequent_indent=indent + " " * hanging)


def _own(definition: Definition) -> Docstring:
    return read_docstring(ast.get_docstring(definition.function.node) or "")


def _about(part: Part) -> Docstring:
    own, meanings, references = _own(part.definition), dict[str, str](), []
    for base in part.bases.values():
        theirs = _about(base.part)
        references.append(theirs.reference)
        for name, meaning in theirs.arguments.items():
            is_later = base.prefix and name != SHARED_BY_BASES
            meanings.setdefault(base.outer_name(name), f"Of {base.part.definition.title}. " * bool(is_later) + meaning)
    meanings |= own.arguments
    taken = {each.name: meanings[each.name] for each in part.signature.hyperparameters if each.name in meanings}
    return Docstring(own.summary, taken, " ".join(filter(None, dict.fromkeys((own.reference, *references)))))
