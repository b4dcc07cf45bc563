"""Brings an output folder up to date, touching only files that a build wrote."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from optdsl.interface import MARK

_LISTING = "files.txt"  # what the last build wrote


class OutputError(Exception):
    pass


@dataclass(frozen=True)
class Changes:
    write: Mapping[Path, bytes]
    remove: tuple[Path, ...]

    @property
    def paths(self) -> list[Path]:
        return sorted((*self.write, *self.remove))


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(2 * len(MARK)).strip().lstrip(b"#/% ") == MARK.encode()


def find_changes(files: Mapping[str, str], folder: Path) -> Changes:
    """What it takes for `folder` to hold `files`. Raises `OutputError` if a file of the user's is in the way."""
    listing = "".join(f"{line}\n" for line in (f"# {MARK}", *sorted(files)))
    wanted = {folder / name: text.encode() for name, text in {**files, _LISTING: listing}.items()}
    try:
        places = dict.fromkeys(parent for path in wanted for parent in path.parents)
        in_the_way = [path for path in places if os.path.lexists(path) and not path.is_dir()]
        in_the_way += [path for path in wanted if os.path.lexists(path) and not _is_ours(path)]
        if in_the_way:
            raise OutputError(f"{in_the_way[0]} was not written by optdsl: move it, or build elsewhere with -o")
        # Git may check text out with other line endings.
        current = {path: path.read_bytes().replace(b"\r\n", b"\n") for path in wanted if path.exists()}
        # The mark alone will not do: a user's copy of a generated file has it too.
        listed = set(current.get(folder / _LISTING, b"").decode(errors="replace").splitlines())
        existing = (path for path in folder.glob("*/*") if not path.parent.is_symlink())
        written = (path for path in existing if path.relative_to(folder).as_posix() in listed)
        stale = tuple(sorted(path for path in written if path not in wanted and _is_ours(path)))
    except OSError as error:
        raise OutputError(f"cannot read {error.filename}: {error.strerror}") from None
    return Changes({path: data for path, data in wanted.items() if current.get(path) != data}, stale)


def apply_changes(changes: Changes) -> None:
    """Every new file is written in full before any old one is replaced, so a full disk changes nothing."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in changes.write}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(changes.write[path])
        for path, draft in drafts.items():
            draft.replace(path)
        for path in changes.remove:
            path.unlink()
        for path in changes.paths:  # bytecode is judged by size and whole seconds, which a quick rebuild can match
            for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                bytecode.unlink(missing_ok=True)
    except OSError as error:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
        raise OutputError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None
    for folder in {path.parent for path in changes.remove}:
        if all(entry.name == "__pycache__" and not any(entry.iterdir()) for entry in folder.iterdir()):
            shutil.rmtree(folder)
