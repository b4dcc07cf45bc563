"""Lays out nested calls, tuples and dicts as Python source: on one line where they fit."""

from dataclasses import dataclass
from typing import Any

from optdsl.codegen.text import LINE_LENGTH, literal


@dataclass(frozen=True)
class Code:
    """Source text, as opposed to a string value."""

    text: str


class Call:
    def __init__(self, function: str, /, *args: Any, **keywords: Any) -> None:
        self.function = function
        self.items = [("", arg) for arg in args] + [(f"{name}=", value) for name, value in keywords.items()]


def lay_out(value: Any, depth: int = 0, prefix: str = "") -> str:
    """`prefix` is what stands before the value on its line, and is part of the result."""
    if isinstance(value, Call):
        opening, items, closing = f"{value.function}(", value.items, ")"
    elif isinstance(value, dict):
        opening, items, closing = "{", [(f"{literal(key)}: ", item) for key, item in value.items()], "}"
    elif isinstance(value, tuple):
        opening, items, closing = "(", [("", item) for item in value], ")"
    else:
        return prefix + (value.text if isinstance(value, Code) else literal(value))
    parts = [lay_out(item, depth + 1, label) for label, item in items]
    comma = "," * (isinstance(value, tuple) and len(parts) == 1)
    line = f"{prefix}{opening}{', '.join(parts)}{comma}{closing}"
    if "\n" not in line and 4 * depth + len(line) < LINE_LENGTH:
        return line
    indent = "    " * depth
    return "".join((f"{prefix}{opening}\n", *(f"{indent}    {part},\n" for part in parts), indent, closing))
