"""The module-level names of a spec file, found without running it."""

import ast
import copy
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path

from optdsl.compiler.diagnostics import FaultError
from optdsl.compiler.frontend import library, packages
from optdsl.compiler.frontend.source import Source, read_source
from optdsl.compiler.frontend.values import MISSING, Deferred, Foreign, Function, Namespace, Value
from optdsl.compiler.problems import Problem
from optdsl.interface import CARRIED_SPEC
from optdsl.lang import helpers

Resolver = Callable[["FileScope"], Value]  # it is given the file as the asker sees it


class Files:
    """Reads each file of one build once."""

    def __init__(self) -> None:
        self._scopes: dict[Path, FileScope] = {}

    def open(self, path: Path) -> "FileScope":
        key = path.resolve()
        if key not in self._scopes:
            self._scopes[key] = FileScope(read_source(path), self)
        return self._scopes[key]

    def language(self, name: str) -> Value:
        if name in helpers.__all__:
            return self.open(Path(helpers.__file__)).lookup(name)
        return (library.LANGUAGE | library.FOR_HELPERS).get(name, MISSING)

    def module(self, dotted: str, folder: Path, level: int = 0) -> Value:
        if level == 0 and (dotted == "optdsl.lang" or dotted.startswith("optdsl.lang.")):
            return Namespace(dotted, self.language)
        if level == 0 and (dotted == "optdsl.optim" or f"{dotted}.".startswith("optdsl.modifiers.")):
            return Namespace(dotted, self.catalogue)
        if level == 0 and dotted == "optdsl":
            return Namespace(dotted, lambda name: self.module(f"optdsl.{name}", folder))
        if level == 0 and dotted in library.FAMILIAR_MODULES:
            return library.familiar_module(dotted)
        parts = dotted.split(".") if dotted else []
        # An absolute import may name the spec's own folder, as in `from specs.shared import ...`.
        roots = [folder.joinpath(*[".."] * (level - 1))] if level else [folder, folder / ".."]
        for root in roots:
            path = root.joinpath(*parts)
            if parts and (file := path.with_name(f"{parts[-1]}.py")).is_file():
                return Namespace(dotted, self.open(file).lookup)
            if packages.is_built(path):
                return Namespace(dotted, partial(self._built_rule, path))
            if path.is_dir():
                return Namespace(dotted, partial(self.module, folder=path, level=1))
        if level == 0 and (installed := packages.find_installed(parts)):
            return Namespace(dotted, partial(self._built_rule, installed))
        return MISSING

    def catalogue(self, name: str) -> Value:
        """A modifier or a rule of `optdsl.optim`."""
        if name in (modifiers := self.open(packages.MODIFIERS)).names():
            return modifiers.lookup(name)
        return self.module(packages.CATALOGUE, packages.MODIFIERS.parent).lookup(name)

    def _built_rule(self, package: Path, name: str) -> Value:
        if (folder := packages.rule_folder(package, name)) is None:
            return MISSING
        return self.carried(folder)

    def carried(self, folder: Path) -> Value:
        """The rule in one folder of a built package."""
        scope = self.open(folder / CARRIED_SPEC)
        return scope.lookup(packages.defined_last(scope.source.tree))


class FileScope:
    def __init__(self, source: Source, files: Files) -> None:
        self.source = source
        self._files = files
        self._bindings: dict[str, list[tuple[int, Resolver]]] = {}
        self._star_imports: list[Callable[[], Value]] = []
        self._resolving: set[tuple[str, int | None]] = set()
        self._positions = {statement: position for position, statement in enumerate(source.tree.body)}
        self._horizon = len(self._positions)
        for statement, position in self._positions.items():
            for name, resolver in self._bind(statement, position):
                self._bindings.setdefault(name, []).append((position, resolver))

    def names(self) -> list[str]:
        return list(self._bindings)

    def seen_from(self, statement: ast.stmt) -> "FileScope":
        """A name that is bound again further down means what it does when this statement runs."""
        seen = copy.copy(self)
        seen._horizon = self._positions[statement]
        return seen

    def has_run(self, statement: ast.stmt) -> bool:
        return self._positions[statement] < self._horizon

    def lookup(self, name: str, before: int | None = None) -> Value:
        if (name, before) in self._resolving:  # files that import it from each other
            return MISSING
        self._resolving.add((name, before))
        try:
            bindings = self._bindings.get(name, [])
            earlier = bisect_left(bindings, self._horizon if before is None else before, key=itemgetter(0))
            if earlier or (bindings and before is None):
                return bindings[earlier - 1][1](self)
            for resolver in reversed(self._star_imports):
                if isinstance(module := resolver(), Namespace) and (value := module.lookup(name)) is not MISSING:
                    return value
            return library.PYTHON.get(name, MISSING)
        finally:
            self._resolving.discard((name, before))

    def _bind(self, statement: ast.stmt, position: int) -> list[tuple[str, Resolver]]:
        match statement:
            case ast.FunctionDef():
                return [(statement.name, partial(Function, statement))]
            case ast.Import():
                names = [(a.asname, a.name) if a.asname else (a.name.partition(".")[0],) * 2 for a in statement.names]
                return [(name, partial(_import, module, 0, None)) for name, module in names]
            case ast.ImportFrom(module=module, level=level):
                if statement.names[0].name == "*":
                    self._star_imports.append(partial(self._files.module, module or "", self._folder(), level))
                    return []
                return [(a.asname or a.name, partial(_import, module or "", level, a.name)) for a in statement.names]
            case ast.Assign(targets=targets, value=value):
                return [pair for target in targets for pair in self._assign(target, value, position)]
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return self._assign(target, value, position)
            case ast.AugAssign(target=ast.Name() as target):
                updated = ast.copy_location(ast.BinOp(target, statement.op, statement.value), statement)
                return self._assign(target, updated, position)
            case ast.ClassDef() | ast.AsyncFunctionDef():
                return [(statement.name, partial(_foreign, f"'{statement.name}', which is no plain function,"))]
            case ast.AnnAssign():
                return []
        return _unknowable(statement)

    def _assign(self, target: ast.expr, value: ast.expr, position: int) -> list[tuple[str, Resolver]]:
        if isinstance(target, ast.Name):
            return [(target.id, lambda scope: Deferred(value, _Earlier(scope, position)))]
        if not isinstance(target, ast.Tuple | ast.List) or any(isinstance(item, ast.Starred) for item in target.elts):
            return _unknowable(target)
        pairs = []
        for index, item in enumerate(target.elts):
            place = ast.copy_location(ast.Constant(index), item)
            pairs += self._assign(item, ast.copy_location(ast.Subscript(value, place, ast.Load()), value), position)
        return pairs

    def _folder(self) -> Path:
        return Path(self.source.path).parent

    def imported(self, module: str, level: int, name: str | None) -> Value:
        value = self._files.module(module, self._folder(), level)
        if name is not None and isinstance(value, Namespace):
            value = value.lookup(name)
        if value is MISSING:
            dotted = "." * level + module
            raise FaultError(Problem.IMPORT, what=f"'{name}' from '{dotted}'" if name else f"'{dotted}'")
        return value


def _import(module: str, level: int, name: str | None, scope: FileScope) -> Value:
    return scope.imported(module, level, name)


def _foreign(description: str, scope: FileScope) -> Foreign:
    return Foreign(description)


def _unknowable(root: ast.AST) -> list[tuple[str, Resolver]]:
    """The names that some code binds or changes, in a way that only running it would show."""
    names = []
    for node in ast.walk(root):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                names.append(name)
            case ast.FunctionDef():
                names.append(node.name)
            case ast.alias():
                names.append(node.asname or node.name)
    return [(name, partial(_foreign, f"'{name}', which is known only by running the file,")) for name in names]


@dataclass(frozen=True)
class _Earlier:
    """A file as one of its module-level statements sees it."""

    scope: FileScope
    position: int

    @property
    def source(self) -> Source:
        return self.scope.source

    def lookup(self, name: str) -> Value:
        return self.scope.lookup(name, self.position)

    def names(self) -> list[str]:
        return self.scope.names()
