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

_SUFFIX = ".dll" if os.name == "nt" else ".so"
_CHECKSUM_DIGITS = 32


def cache_folder() -> Path | None:
    """The cache's folder. Code is loaded from it, so it is None if anyone but this user and root can write there."""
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
    """Root can replace any code that we run anyway, and fills the cache of an image for the user who runs it."""
    return not hasattr(os, "getuid") or (
        status.st_uid in (os.getuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )


def _lets_anyone_rename(status: os.stat_result) -> bool:
    """Whether others can rename entries here, and so swap the cache between a library's check and its loading."""
    return hasattr(os, "getuid") and bool(status.st_mode & stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX


def _name(key: str, library: bytes) -> str:
    """A library's file name, with a checksum.

    Loading a cut-off library kills the process. A checksum inside the file would spoil its signature.
    """
    return key + hashlib.sha256(key.encode() + library).hexdigest()[:_CHECKSUM_DIGITS] + _SUFFIX


def find_library(keys: list[str]) -> ctypes.CDLL | None:
    """A cached library whose name starts with one of these, the earlier the better."""
    if (folder := cache_folder()) is None:
        return None
    try:
        names = [name for name in os.listdir(folder) if name.startswith(tuple(keys))]
    except OSError:
        return None
    loaded = (_load_checked(folder / name) for key in keys for name in names if name.startswith(key))
    return next(filter(None, loaded), None)


def build_library(key: str, compile_to: Callable[[Path], None], runs_here: bool) -> ctypes.CDLL | None:
    """Compile a library and keep it. One for other CPUs is not loaded."""
    folder = cache_folder()
    try:
        # On NFS and on Windows a loaded library keeps its folder from being removed.
        with tempfile.TemporaryDirectory(prefix="optdsl-", ignore_cleanup_errors=True) as temporary:
            built = Path(temporary) / f"{key}kernel{_SUFFIX}"
            compile_to(built)
            name = _name(key, library := built.read_bytes())
            if folder is not None:
                _publish(library, folder / name)
            if not runs_here:
                return None
            # The cache comes first, because the temporary folder may be mounted `noexec`.
            return (folder and _load_checked(folder / name)) or ctypes.CDLL(str(built))
    except OSError as error:
        raise UnavailableError(f"the kernel could not be written or loaded: {error}") from None


def _load_checked(path: Path) -> ctypes.CDLL | None:
    with suppress(OSError):
        if _is_private(path.stat()) and path.name == _name(path.stem[:-_CHECKSUM_DIGITS], path.read_bytes()):
            return ctypes.CDLL(str(path))
    return None


def _publish(library: bytes, path: Path) -> None:
    """Write a library by renaming, so that processes which start together need no lock and never see half a file."""
    with suppress(OSError):
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(library)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
