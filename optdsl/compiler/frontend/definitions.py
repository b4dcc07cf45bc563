"""Finds what a file defines: rules, modifiers, and modifiers applied to rules. Nothing is run."""

import ast
import builtins
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from optdsl.compiler import limits
from optdsl.compiler.diagnostics import FaultError, Span, SpecError, diagnose
from optdsl.compiler.frontend.file_scope import FileScope
from optdsl.compiler.frontend.values import MISSING, Builtin, Deferred, Foreign, Function, Namespace, Scope, Value
from optdsl.compiler.problems import Problem


class Decoration(NamedTuple):
    """The arguments of `@rule`."""

    positional: tuple[str, ...] = ()
    sparse_unless: tuple[str, ...] | None = None


BARE = Decoration()


@dataclass(frozen=True)
class Definition:
    """A rule or a modifier with its further methods, not yet read. A modifier that has its `bases` is a rule too."""

    function: Function
    decoration: Decoration = BARE
    methods: tuple[Function, ...] = ()
    is_modifier: bool = False
    bases: tuple["Definition", ...] = ()

    @property
    def is_rule(self) -> bool:
        return bool(self.bases) or not self.is_modifier

    @property
    def title(self) -> str:
        """The expression that names it, such as `Outer(Inner(Base))`."""
        return self.function.node.name + f"({', '.join(base.title for base in self.bases)})" * bool(self.bases)

    @property
    def base_arguments(self) -> list[str]:
        """The arguments before the `*` that a modifier calls."""
        node = self.function.node
        names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)[2:]] if self.is_modifier else []
        return [name for name in names if calls_of(name, node)]

    def walk(self) -> Iterator["Definition"]:
        """Itself and all that it is made of. The innermost first base comes first."""
        for base in self.bases:
            yield from base.walk()
        yield self


def calls_of(name: str, root: ast.AST) -> list[ast.Call]:
    calls = (node for node in ast.walk(root) if isinstance(node, ast.Call))
    return [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == name]


def apply_modifier(
    modifier: Definition, given: Sequence[Definition], named: dict[str, Definition], span: Span
) -> Definition:
    if not (arguments := modifier.base_arguments):
        raise SpecError([diagnose(Problem.NO_BASE, modifier.function.span(), name=modifier.title)])
    signature = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in dict.fromkeys(arguments)]
    )
    try:
        applied = replace(modifier, bases=signature.bind(*given, **named).args)
    except TypeError as error:
        shown = f"{modifier.title}{signature}"
        raise SpecError([diagnose(Problem.ARGUMENTS, span, reason=str(error), signature=shown)]) from None
    if len(list(applied.walk())) > limits.PARTS:
        what, advice = "the number of rules and modifiers in one rule", "write the common ones as one spec"
        raise SpecError([diagnose(Problem.TOO_LARGE, span, what=what, limit=limits.PARTS, advice=advice)])
    return applied


def statement_definitions(node: ast.stmt, scope: FileScope) -> Iterator[tuple[str, Definition]]:
    """What a statement at the top level defines, by name."""
    if isinstance(node, ast.FunctionDef):
        if found := _decorated(Function(node, scope)):
            yield node.name, found
        else:
            _require_owner(node, scope)
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for name, call in (pair for target in targets for pair in _named_calls(target, node.value)):
            if found := find_definition(call, scope.seen_from(node)):
                yield name, found


def _named_calls(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.Call]]:
    match target, value:
        case ast.Name(id=name), ast.Call() as call if not name.startswith("_"):
            yield name, call
        case ((ast.Tuple(elts=names) | ast.List(elts=names)), (ast.Tuple(elts=items) | ast.List(elts=items))):
            for pair in zip(names, items, strict=False):
                yield from _named_calls(*pair)


def find_definition(node: ast.expr, scope: Scope, depth: int = 0) -> Definition | None:
    """What a name or a call stands for. None is for all else that a file may hold, such as `Path(__file__)`."""
    if depth > limits.NESTING:
        return None
    if not isinstance(node, ast.Call):
        return definition_of(_quietly(node, scope), depth)
    modifier = find_definition(node.func, scope, depth + 1)
    if modifier is None:
        _refuse_misspelling(node, scope, depth)
    if modifier is None or modifier.is_rule:
        return None
    given = [_base(arg, scope, depth) for arg in node.args]
    named = {keyword.arg or "**": _base(keyword.value, scope, depth) for keyword in node.keywords}
    return apply_modifier(modifier, given, named, scope.source.span(node))


def _refuse_misspelling(call: ast.Call, scope: Scope, depth: int) -> None:
    """A call on nothing but rules, of a name that running the file would not find either."""
    name, statements = ast.unparse(call.func), scope.source.tree.body
    stars = [s.module or "" for s in statements if isinstance(s, ast.ImportFrom) and s.names[0].name == "*"]
    try:
        is_unknown = isinstance(call.func, ast.Name) and scope.lookup(name) is MISSING and not hasattr(builtins, name)
        is_unknown &= all(module.startswith("optdsl.") for module in stars)
    except FaultError as fault:
        is_unknown = str(fault.fields.get("what")).endswith("from 'optdsl.optim'")
    except SpecError:
        return
    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
    if is_unknown and arguments and all(find_definition(argument, scope, depth + 1) for argument in arguments):
        advice = "a modifier comes from optdsl.optim, from this file or from a file beside it"
        raise SpecError([diagnose(Problem.UNKNOWN_NAME, scope.source.span(call.func), name=name, advice=advice)])


def definition_of(value: Value, depth: int = 0) -> Definition | None:
    if isinstance(value, Deferred):
        return find_definition(value.node, value.scope, depth + 1)
    return _decorated(value) if isinstance(value, Function) else None


def _base(node: ast.expr, scope: Scope, depth: int) -> Definition:
    found, span = find_definition(node, scope, depth + 1), scope.source.span(node)
    if found and found.is_rule:
        return found
    try:
        value = resolve(node, scope)
    except FaultError as fault:
        raise SpecError([diagnose(fault.problem, span, **fault.fields)]) from None
    what = value.description if isinstance(value, Foreign) else f"`{ast.unparse(node)}`"
    raise SpecError([diagnose(Problem.NOT_A_RULE, span, what=what)])


def resolve(node: ast.expr, scope: Scope) -> Value:
    """The value of a name, or of a chain of attributes through modules."""
    if isinstance(node, ast.Name):
        return scope.lookup(node.id)
    owner = resolve(node.value, scope) if isinstance(node, ast.Attribute) else MISSING
    while isinstance(owner, Deferred):
        owner = resolve(owner.node, owner.scope)
    return owner.lookup(node.attr) if isinstance(owner, Namespace) and isinstance(node, ast.Attribute) else MISSING


def _quietly(node: ast.expr, scope: Scope) -> Value:
    try:
        return resolve(node, scope)
    except (FaultError, SpecError, RecursionError):  # what a spec cannot import may still serve the rest of its file
        return MISSING


def _decorated(function: Function) -> Definition | None:
    scope = function.scope
    for decorator in function.node.decorator_list if isinstance(scope, FileScope) else ():
        assert isinstance(scope, FileScope)
        if _is_ours(decorator, "rule", scope):  # it is compiled where it stands, and a modifier where it is applied
            function = Function(function.node, scope.seen_from(function.node))
            return Definition(function, _decoration(decorator, function), _methods(function, scope))
        if _is_ours(decorator, "modifier", scope):
            if isinstance(decorator, ast.Call):
                reason = "`modifier` takes no arguments"
                raise SpecError([diagnose(Problem.DECORATOR, function.span(decorator), reason=reason)])
            return Definition(function, BARE, _methods(function, scope), is_modifier=True)
    return None


def _is_ours(decorator: ast.expr, name: str, scope: Scope) -> bool:
    called = decorator.func if isinstance(decorator, ast.Call) else decorator
    is_spelled_so = name == "rule" and name == getattr(called, "id", getattr(called, "attr", None))
    return is_spelled_so or _quietly(called, scope) == Builtin(name)


def _owners(node: ast.stmt) -> list[ast.Attribute]:
    """The decorators that make a function a further method."""
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return [each for each in decorators if isinstance(each, ast.Attribute) and each.attr == "method"]


def _methods(owner: Function, asker: FileScope) -> tuple[Function, ...]:
    body, name, found = owner.scope.source.tree.body, owner.node.name, []
    for node in body[body.index(owner.node) + 1 :]:
        if isinstance(node, ast.FunctionDef) and asker.has_run(node):
            if name in (ast.unparse(decorator.value) for decorator in _owners(node)):
                found.append(Function(node, owner.scope))
            elif node.name == name and node.decorator_list:
                break
    return tuple(found)


def _require_owner(node: ast.FunctionDef, scope: FileScope) -> None:
    for decorator in _owners(node):
        earlier = scope.source.tree.body[: scope.source.tree.body.index(node)]
        functions = (each for each in earlier if isinstance(each, ast.FunctionDef))
        if not any(
            each.name == ast.unparse(decorator.value) and _decorated(Function(each, scope)) for each in functions
        ):
            reason = "a method follows the `def` of its rule or modifier, in the same file"
            raise SpecError([diagnose(Problem.DECORATOR, scope.source.span(decorator), reason=reason)])


def _decoration(decorator: ast.expr, function: Function) -> Decoration:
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
        raise SpecError([diagnose(Problem.DECORATOR, function.span(decorator), reason=reason)])
    return Decoration(**given)
