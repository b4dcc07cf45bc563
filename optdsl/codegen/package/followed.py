"""Prints a `Followed` as the data file that it was read from, for a package to carry beside its spec."""

import json
from typing import Any

from optdsl.followed import Followed, Setting


def print_followed(rule: str, followed: Followed) -> str:
    lines = [f"{key} = {_toml(value)}" for key, value in _given(followed).items() if not isinstance(value, dict)]
    for table, entries in _given(followed).items():
        lines += [f"{table}.{_toml(key)} = {_toml(entries[key])}" for key in entries if isinstance(entries, dict)]
    return "\n".join((f"[{_toml(rule)}]", *lines, ""))


def _given(data: Followed | Setting) -> dict[str, Any]:
    return {name: value for name, value in vars(data).items() if value != getattr(type(data)(), name)}


def _toml(value: Any) -> str:
    if isinstance(value, Setting):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in _given(value).items()) + "}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):  # JSON's escapes are TOML's too, except that it leaves DEL as it is
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return repr(value).lower()
