"""Imports the rules of a package that another version of optdsl built, by compiling the specs that it carries."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

_stale: dict[str, dict[str, str]] = {}  # the names of the rules, by package and folder


def register_package(package: str, built_by: str, folders: Mapping[str, str], /) -> None:
    """Called by a built package as it is imported, with the folder of each rule by the rule's name.

    Packages of every version call this function, so its name, its module and its arguments never change.
    """
    if _is_current(built_by):
        _stale.pop(package, None)
        return
    _stale[package] = {folder: name for name, folder in folders.items()}
    if _StaleFinder not in sys.meta_path:
        sys.meta_path.insert(0, _StaleFinder)


def _is_current(built_by: str) -> bool:
    # The catalogue is installed with the compiler that built it, so its record saves reading the compiler's source.
    if built_by == getattr(import_module("optdsl_generated"), "_BUILT_BY", None):
        return True
    from optdsl.fingerprint import compiler_version

    return built_by == compiler_version()


class _StaleFinder:
    """Takes over the import of each rule's folder in a stale package. Pickles name that module."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, folder = name.rpartition(".")
        if not path or folder not in _stale.get(package, ()):
            return None
        file = str(Path(path[0], folder, "__init__.py"))
        return spec_from_file_location(name, file, loader=_StaleLoader(name, file))


class _StaleLoader(SourceFileLoader):
    """Runs newly compiled code under the name of a rule's folder.

    The finder cannot compile: it holds Python's global import lock, which another thread may be waiting for.
    """

    def exec_module(self, module: ModuleType) -> None:
        from optdsl.compiler.diagnostics import SpecError
        from optdsl.in_process import compile_carried

        package, _, folder = self.name.rpartition(".")
        name = _stale[package][folder]
        try:
            compiled = compile_carried(Path(self.path).parent, name)
        except SpecError as error:
            raise ImportError(
                f"another version of optdsl built {package}, and this one cannot compile its rule {name}: "
                f"run `optdsl build` on its specs again\n{error}",
                name=self.name,
            ) from None
        self.path = module.__file__ = str(compiled / "__init__.py")
        module.__path__.insert(0, str(compiled))  # the old folder stays behind it, for the user's own modules there
        super().exec_module(module)
