"""Writes a rule with all that it uses as one spec, which its package carries for later compilers to read.

The helpers and constants may come from several files, or from a running process, so their names may have to change.
"""

import ast
from contextlib import suppress

from optdsl.compiler.diagnostics import FaultError, SpecError
from optdsl.compiler.frontend import library
from optdsl.compiler.frontend.definitions import BARE, Definition, resolve
from optdsl.compiler.frontend.live_scope import live_value
from optdsl.compiler.frontend.values import MISSING, Builtin, Deferred, Function, Namespace, Scope, Value
from optdsl.lang import helpers

_LANGUAGE = "optdsl.lang"


def carried_spec(definition: Definition) -> str:
    """The rule is the last thing that the text defines."""
    writer = _Writer(definition)
    try:
        expression = writer.definition(definition)
    except RecursionError:  # code that the rule never reaches may be of any depth; such a rule is not carried
        return ""
    last = [f"{writer.free('Composed', set())} = {expression}"] * bool(definition.bases)
    return "\n\n\n".join(("\n".join(sorted(writer.imports)), *writer.pieces, *last)) + "\n"


class _Writer:
    def __init__(self, whole: Definition) -> None:
        self.imports: set[str] = set()
        self.pieces: list[str] = []  # each after those that it uses
        methods = (method.node.name for each in whole.walk() for method in each.methods)
        self._taken = {*library.PYTHON, *methods, "rule", "modifier"}
        self._titles = {each.function.node.name for each in whole.walk()}
        self._names: dict[tuple[str, str], str] = {}  # by the wish and the text
        self._written: dict[tuple[ast.AST, str], str] = {}

    def free(self, wish: str, avoided: set[str]) -> str:
        name = wish
        while name in self._taken or name in avoided:
            name += "_"
        self._taken.add(name)
        return name

    def definition(self, definition: Definition) -> str:
        """The expression that stands for it."""
        bases = ", ".join(map(self.definition, definition.bases))
        decorator = "modifier" if definition.is_modifier else "rule"
        self.imports.add(f"from {_LANGUAGE} import {decorator}")
        arguments = zip(BARE._fields, definition.decoration, BARE, strict=True)
        given = ", ".join(f"{name}={value!r}" for name, value, default in arguments if value != default)
        function, methods = self._function(definition.function), list(map(self._function, definition.methods))
        key = (function.name, "\n".join(map(ast.unparse, (function, *methods))))
        if key not in self._names:
            function.name = self._names[key] = self.free(function.name, set())
            self.pieces.append(f"@{decorator}{f'({given})' * bool(given)}\n{ast.unparse(function)}")
            self.pieces += [f"@{function.name}.method\n{ast.unparse(method)}" for method in methods]
        return self._names[key] + f"({bases})" * bool(bases)

    def _function(self, function: Function) -> ast.FunctionDef:
        (node,) = ast.parse(ast.unparse(function.node)).body
        assert isinstance(node, ast.FunctionDef)
        node.decorator_list, args = [], node.args
        _Renamer(self, function.scope, node).visit(node)
        if function.defaults is not None:  # Python has evaluated them, perhaps in a scope that is gone

            def evaluated(arg: ast.arg, default: ast.expr | None) -> ast.expr | None:
                if default is None or not any(isinstance(part, ast.Name) for part in ast.walk(default)):
                    return default
                return self._literal(live_value((function.defaults or {})[arg.arg]), arg.arg) or default

            positional = (*args.posonlyargs, *args.args)[::-1]
            args.defaults = list(filter(None, map(evaluated, positional, args.defaults[::-1])))[::-1]
            args.kw_defaults = list(map(evaluated, args.kwonlyargs, args.kw_defaults))
        return node

    def _literal(self, value: Value, wish: str) -> ast.expr | None:
        if value is None or isinstance(value, bool | float | str):
            return ast.Constant(value)
        if isinstance(value, tuple):
            return ast.Tuple([self._literal(item, f"{wish}_item") or ast.Name("_") for item in value])
        name = self.bind(f"{wish}_value", value, set())
        return ast.Name(name) if name else None

    def bind(self, wish: str, value: Value, local: set[str]) -> str | None:
        """The name that `value` has in the text. None if a rule could not use it anyway."""
        if isinstance(value, Builtin) and not value.origin and value.name in library.PYTHON:
            return value.name if value.name == wish else self._constant(wish, value.name, local)
        if imported := _import_of(value):
            is_new, name = self._name(wish, imported, local)
            self.imports |= {imported + f" as {name}" * (imported.split()[-1] != name)} if is_new else set()
            return name
        if isinstance(value, Function) and not value.node.decorator_list:
            if (value.node, wish) not in self._written:
                self._written[value.node, wish] = wish  # for a helper that names itself
                node = self._function(value)
                is_new, node.name = self._name(wish, ast.unparse(node), local)
                self.pieces += [ast.unparse(node)] * is_new
                self._written[value.node, wish] = node.name
            return self._written[value.node, wish]
        if isinstance(value, Deferred):
            if (value.node, wish) not in self._written:
                copy = ast.parse(ast.unparse(value.node), mode="eval")
                text = ast.unparse(_Renamer(self, value.scope, copy).visit(copy))
                self._written[value.node, wish] = self._constant(wish, text, local)
            return self._written[value.node, wish]
        if value is None or isinstance(value, bool | float | str | tuple):
            return self._constant(wish, ast.unparse(self._literal(value, wish) or ast.Name("_")), local)
        return None

    def _constant(self, wish: str, text: str, local: set[str]) -> str:
        is_new, name = self._name(wish, text, local)
        self.pieces += [f"{name} = {text}"] * is_new
        return name

    def _name(self, wish: str, text: str, local: set[str]) -> tuple[bool, str]:
        if is_new := (wish, text) not in self._names:
            self._names[wish, text] = self.free(wish, (local - {wish}) | self._titles)
        return is_new, self._names[wish, text]


def _import_of(value: Value) -> str | None:
    if isinstance(value, Builtin) and (value.origin or value.name in library.LANGUAGE):
        return f"from {value.origin or _LANGUAGE} import {value.name}"
    if isinstance(value, Function) and value.scope.source.path == helpers.__file__:
        return f"from {_LANGUAGE} import {value.node.name}" if value.node.name in helpers.__all__ else None
    if isinstance(value, Namespace) and value.name in library.FAMILIAR_MODULES:
        return f"import {value.name}"
    return None


class _Renamer(ast.NodeTransformer):
    """Binds what one function or constant takes from around it."""

    def __init__(self, writer: _Writer, scope: Scope, root: ast.AST) -> None:
        self._writer, self._scope = writer, scope
        names = [node for node in ast.walk(root) if isinstance(node, ast.Name)]
        self._arguments = {node.arg for node in ast.walk(root) if isinstance(node, ast.arg)}
        self._local = self._arguments | {name.id for name in names}
        # A line reads before it assigns, as in `norm = norm(g)`.
        first = {n.id: n for n in sorted(names, key=lambda n: (n.lineno, isinstance(n.ctx, ast.Store)), reverse=True)}
        self._assigned_first = {name for name, node in first.items() if isinstance(node.ctx, ast.Store)}

    def _value(self, node: ast.expr) -> Value:
        with suppress(FaultError, SpecError):
            return resolve(node, self._scope)
        return MISSING

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        hidden, self._arguments = self._arguments, set()  # a default does not see the arguments
        self.generic_visit(node)
        self._arguments = hidden
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        value = MISSING if node.id in self._arguments else self._value(node)
        # A notebook's variable that only shares a local's name stays out.
        if node.id not in self._assigned_first or _import_of(value):
            node.id = self._writer.bind(node.id, value, self._local) or node.id
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        path = ast.unparse(node).split(".")
        if path[0] not in self._arguments | self._assigned_first and not _import_of(self._value(node.value)):
            wish = "_".join(path) + "_" * ("_".join(path) in self._local)
            if name := self._writer.bind(wish, self._value(node), self._local):
                return ast.Name(name)
        return self.generic_visit(node)
