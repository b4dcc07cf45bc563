"""Templates, and the quoting that keeps an author's text from becoming code."""

import math
import re
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unicodedata import east_asian_width

import jinja2

from optdsl.compiler.operations import Binding
from optdsl.interface import MARK

LINE_LENGTH = 120
UNFORMATTED = "# fmt: off"
_QUOTE_WIDTH = LINE_LENGTH - 8
_LONGEST_EXCERPT = 600  # an unrolled loop quotes its statements in every turn
# In a quoted spec, these would speak to the tools that check the generated file.
_DIRECTIVE = re.compile(r"# *(noqa|type:|ruff:|flake8:|fmt:|mypy:|isort:|optdsl:).*", re.IGNORECASE)


@dataclass(frozen=True)
class Text:
    """An expression, and how tightly its outermost operator binds."""

    code: str
    binding: Binding = Binding.ATOM

    def within(self, binding: int) -> str:
        return self.code if self.binding >= binding else f"({self.code})"


def literal(value: Any) -> str:
    """Python source for a string, a number, a bool, None or a tuple of these."""
    if isinstance(value, str):
        quote = "'" if value.count('"') > value.count("'") else '"'  # as a formatter would choose
        return quote + _escape(value).replace(quote, "\\" + quote).replace("\n", "\\n") + quote
    if isinstance(value, tuple):
        return "(" + ", ".join(map(literal, value)) + "," * (len(value) == 1) + ")"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value).replace("e+", "e")


def _escape(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text.replace("\\", "\\\\"))


def docstring(text: str, indent: int = 0) -> str:
    text = text.encode(errors="backslashreplace").decode()  # a class's docstring cannot hold a lone surrogate
    body = re.sub(r'\A"|"(?=""|\Z)', r"\\x22", _escape(text.strip()))  # quotes that would join the delimiters
    lines = [(" " * indent + line).rstrip() for line in body.split("\n")]
    if len(lines) == 1:
        return f'"""{body}"""'
    return '"""' + "\n".join(lines).lstrip() + "\n" + " " * indent + '"""'


def _wrapped(line: str, width: int) -> list[str]:
    indent = " " * min(len(line) - len(line.lstrip()) + 4, width // 2)
    return textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False) or [""]


def _quoted(text: str, prefix: str, width: int) -> list[str]:
    """A backslash or its trigraph at the end would carry a C comment onto the next line."""
    printable = _DIRECTIVE.sub("", "".join(c if c.isprintable() or c == "\n" else " " for c in text))
    lines = [part for line in printable.split("\n") for part in _wrapped(line.rstrip(), width)]
    return [f"{prefix}{line}{' .' * line.endswith((chr(92), '??/'))}".rstrip() for line in lines]


def comment(text: str, sign: str) -> str:
    """`text` as line comments at the top of a file."""
    return "\n".join(_quoted(text, f"{sign}     ", _QUOTE_WIDTH))


def excerpt(text: str, sign: str, indent: int) -> list[str]:
    """A spec's statement as comments among code. The `>` keeps one that begins `type:` from being a directive."""
    shown = text if len(text) <= _LONGEST_EXCERPT else f"{text[:_LONGEST_EXCERPT]} ..."
    return _quoted(shown, f"{sign} > ", _QUOTE_WIDTH - indent)


def excused(python: str, *codes: str) -> str:
    """A file that tells linters to allow `codes`, and the letters and long lines that its author's rule brought in."""
    mark, *lines = python.split("\n")
    is_long = any(_width(line) > LINE_LENGTH for line in lines)
    needed = [*codes, *["E501"] * is_long, *["RUF001", "RUF002", "RUF003"] * (not python.isascii())]
    excuses = [f"# ruff: noqa: {', '.join(sorted(needed))}, RUF100"] * bool(needed)
    excuses += [UNFORMATTED] * (is_long and UNFORMATTED not in lines)
    return "\n".join((mark, *excuses, *lines))


def _width(line: str) -> int:
    return len(line) if line.isascii() else sum(1 + (east_asian_width(c) in "WF") for c in line)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=literal, docstring=docstring, comment=comment)
    environment.globals.update(mark=MARK)
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)
