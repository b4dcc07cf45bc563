"""The per-user cache of compiled kernels. Whatever is wrong with it costs a compilation, never a step."""

import ctypes
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from optdsl.runtime.backend.runner import UnavailableError

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """None if there is no folder that only this user can write to: code is loaded from it."""
    with suppress(OSError, RuntimeError):
        # `Path.home` raises for a user without an account, so it is asked last.
        root = os.environ.get("OPTDSL_CACHE_DIR") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "optdsl"
        )
        folder = Path(root).expanduser().absolute() / "kernels"
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()) and not _lets_anyone_rename(folder.parent.stat()):
            return folder
    return None


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "getuid") or (
        status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )


def _lets_anyone_rename(status: os.stat_result) -> bool:
    """In such a folder ours could be swapped for another between the check of a library and its loading."""
    return hasattr(os, "getuid") and bool(status.st_mode & stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX


def _seal(name: str, library: bytes) -> bytes:
    return hashlib.sha256(name.encode() + library).digest()


def load_library(name: str, compile_to: Callable[[Path], None]) -> ctypes.CDLL:
    folder = cache_folder()
    if folder is not None and (library := _load_sealed(folder / name)):
        return library
    try:
        # On NFS a loaded library keeps its folder from being removed.
        with tempfile.TemporaryDirectory(prefix="optdsl-", ignore_cleanup_errors=True) as temporary:
            built = Path(temporary) / name
            compile_to(built)
            if folder is not None:
                _publish(built.read_bytes(), folder / name)
            # The cache comes first, because the temporary folder may be mounted `noexec`.
            return (folder and _load_sealed(folder / name)) or ctypes.CDLL(str(built))
    except OSError as error:
        raise UnavailableError(f"the kernel could not be written or loaded: {error}") from None


def _load_sealed(path: Path) -> ctypes.CDLL | None:
    """A library ends in its own checksum, since loading a cut-off one kills the process."""
    with suppress(OSError):
        content = path.read_bytes()
        if _is_private(path.stat()) and content[-_DIGEST_BYTES:] == _seal(path.name, content[:-_DIGEST_BYTES]):
            return ctypes.CDLL(str(path))
    return None


def _publish(library: bytes, path: Path) -> None:
    """By renaming, so that processes which start together need no lock and never see half a file."""
    with suppress(OSError):
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(library + _seal(path.name, library))
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
