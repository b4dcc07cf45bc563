"""Finds the catalogue's specs, in an installed package or in a checkout."""

import re
from functools import cache
from pathlib import Path

import optdsl_generated

import optdsl


def specs_folder() -> Path:
    package = Path(optdsl.__file__).parent
    return package / "specs" if (package / "specs").is_dir() else package.parent / "specs"


@cache
def catalogue() -> dict[str, Path]:
    """The file of each rule, in alphabetical order."""
    files = {
        name: path
        for path in sorted(specs_folder().glob("*.py"))
        for name in re.findall(r"^def (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    return {name: files[name] for name in sorted(optdsl_generated.__all__, key=str.lower) if name in files}
