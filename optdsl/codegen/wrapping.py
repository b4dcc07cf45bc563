"""Breaks the long lines of generated functions, in Python and in C: at the loosest operator, or inside a call."""

import re
from itertools import accumulate, pairwise

from optdsl.codegen.text import LINE_LENGTH, UNFORMATTED

_INDENT = "    "
# Loosest first. A line ends after a comma, and begins with any other operator.
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=,) ",
        r" (?=(if|else|\?|:) )",
        r" (?=(or|\|\|) )",
        r" (?=(and|&&) )",
        r" (?=([<>]=?|[=!]=) )",
        r" (?=[-+] )",
        r" (?=[*/] )",
    )
]
_STATEMENT = re.compile(r"( +)(.*? = |if |)(.*?)([;:,]?)")
_TRAILING_COMMENT = re.compile(r"( +)(\S.*?)  ((?:#|//) .*)")


def wrap_c(source: str) -> str:
    return "\n".join(part for line in source.split("\n") for part in _wrap_line(line, "//"))


def wrap_python(source: str) -> str:
    """A formatter would choose other breaks, so a file that has any tells it to keep away."""
    mark, *lines = source.split("\n")
    wrapped = [part for line in lines for part in _wrap_line(line, "#")]
    return "\n".join((mark, *[UNFORMATTED] * (wrapped != lines), *wrapped))


def _wrap_line(line: str, sign: str) -> list[str]:
    """The strings in a function's code hold only names, so every bracket and operator is a real one."""
    statement = _STATEMENT.fullmatch(line) if len(line) > LINE_LENGTH else None
    if not statement or line.lstrip().startswith(sign):
        return [line]
    if commented := _TRAILING_COMMENT.fullmatch(line):
        indent, code, comment = commented.groups()
        return [indent + comment, *_wrap_line(indent + code, sign)]
    indent, head, code, tail = statement.groups()
    if head and len(_split(code)) > 1:
        return [f"{indent}{head}(", *_wrap(indent + _INDENT, code), f"{indent}){tail}"]
    return _wrap(indent, code + tail) if len(_split(code)) > 1 else _open(indent, head + code + tail)


def _wrap(indent: str, code: str, hanging: str = "") -> list[str]:
    """Code that stands inside brackets. `hanging` sets its further lines apart from those of its neighbours."""
    if len(indent) + len(code) <= LINE_LENGTH:
        return [indent + code]
    first, *others = _split(code)
    if not others:
        return _open(indent, code)
    lines = _wrap(indent, first, hanging + _INDENT)
    return lines + [line for part in others for line in _wrap(indent + hanging, part, _INDENT)]


def _open(indent: str, code: str) -> list[str]:
    """Puts the contents of the parentheses at the end of `code` on lines of their own."""
    bare = code.rstrip(";:,")
    if not bare.endswith(")"):
        return [indent + code]
    start = max((at + 1 for at, depth in enumerate(_depths(bare)[:-1]) if depth == 0), default=0) + 1
    stop = len(bare) - 1
    return [indent + code[:start], *_wrap(indent + _INDENT, code[start:stop]), indent + code[stop:]]


def _split(code: str) -> list[str]:
    """The operands of the loosest operator that is outside all brackets."""
    depths = _depths(code)
    for pattern in _BREAKS:
        if spaces := [found.start() for found in pattern.finditer(code) if depths[found.start()] == 0]:
            return [code[start + 1 : stop] for start, stop in pairwise((-1, *spaces, len(code)))]
    return [code]


def _depths(code: str) -> list[int]:
    """How many brackets are open after each character."""
    return list(accumulate((character in "([") - (character in ")]") for character in code))
