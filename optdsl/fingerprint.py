"""Names the version of the compiler, so that a built package can record what wrote it."""

import hashlib
from functools import cache
from pathlib import Path

from optdsl import __version__

# All that decides the text of a package. The runtime is left out: it runs whatever the compiler beside it prints,
# so a change that generated code would notice comes with a change to one of these.
SOURCES = ("build/followed.py", "codegen", "compiler", "followed.py", "ieee.py", "interface.py", "lang")


@cache
def compiler_version(root: Path = Path(__file__).parent) -> str:
    """The release and a hash of the compiler's source, which also tells the commits between releases apart."""
    paths = (path for source in SOURCES for path in (root / source, *(root / source).rglob("[!.]*")))
    names = (path.relative_to(root).as_posix() for path in paths if path.suffix in (".py", ".j2") and path.is_file())
    digest = hashlib.sha256()
    for name in sorted(names):
        # Git may check text out with other line endings.
        digest.update(name.encode() + b"\0" + (root / name).read_bytes().replace(b"\r\n", b"\n") + b"\0")
    return f"{__version__}+{digest.hexdigest()[:12]}"
