"""Reads a spec file into text and syntax."""

import ast
import re
import textwrap
import tokenize
import warnings
from dataclasses import dataclass
from pathlib import Path

from optdsl.compiler import limits
from optdsl.compiler.diagnostics import Span, SpecError, diagnose
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Origin


@dataclass(frozen=True, eq=False)
class Source:
    path: str
    lines: tuple[str, ...]
    tree: ast.Module

    def span(self, node: ast.AST) -> Span:
        return Span.of(self.path, self.lines, node)

    def name_span(self, node: ast.stmt) -> Span:
        whole = self.span(node)
        found = re.search(r"def\s+(\w+)", whole.text)
        return Span(self.path, whole.line, found.start(1) + 1, len(found[1]), whole.text) if found else whole

    def origin(self, node: ast.stmt) -> Origin:
        last = node.test if isinstance(node, ast.If) else node.iter if isinstance(node, ast.For) else node
        lines = [line.encode(errors="replace") for line in self.lines[node.lineno - 1 : last.end_lineno]]
        lines[-1] = lines[-1][: last.end_col_offset]  # `ast` counts bytes of UTF-8
        first = lines[0][node.col_offset :]
        others = (line.removeprefix(lines[0][: node.col_offset]) for line in lines[1:])
        text = b"\n".join((first, *others)).decode(errors="ignore").expandtabs(4)
        if last is not node:
            text += ")" * (text.count("(") - text.count(")")) + ": ..."  # a node's extent leaves out its parentheses
        return Origin(node.lineno, node.col_offset, text)

    def quote(self, node: ast.FunctionDef) -> str:
        """The function as its author wrote it, less decorators and docstring."""
        skipped = range(0)
        if ast.get_docstring(node) is not None and self.lines[node.body[0].lineno - 1].lstrip()[:1] in "\"'rRuU":
            skipped = range(node.body[0].lineno, (node.body[0].end_lineno or 0) + 1)
        numbers = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        return textwrap.dedent("\n".join(self.lines[n - 1].expandtabs(4) for n in numbers if n not in skipped))


def read_source(path: Path) -> Source:
    try:
        if path.stat().st_size > limits.FILE_BYTES:
            limit, advice = f"{limits.FILE_BYTES:,} bytes", "split it into several files"
            raise SpecError([diagnose(Problem.TOO_LARGE, Span(str(path)), what="the file", limit=limit, advice=advice)])
        with tokenize.open(path) as file:  # as Python reads it: BOM, coding line, any line ending
            text = file.read()
    except (OSError, UnicodeError, SyntaxError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise SpecError([diagnose(Problem.UNREADABLE, Span(str(path)), reason=reason)]) from None
    return parse_source(text, str(path))


def parse_source(text: str, path: str) -> Source:
    lines = tuple(re.split(r"\r\n|\r|\n", text))  # `splitlines` also cuts at form feeds, which Python does not
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # an unknown escape in a docstring is only text
            return Source(path, lines, ast.parse(text, path))
    except (SyntaxError, ValueError) as error:
        line = min(getattr(error, "lineno", None) or 1, len(lines))
        span = Span(path, line, max(getattr(error, "offset", None) or 1, 1), 1, lines[line - 1])
        raise SpecError([diagnose(Problem.SYNTAX, span, reason=getattr(error, "msg", error))]) from None
    except (RecursionError, MemoryError):
        advice = "split long expressions into several statements"
        fault = diagnose(Problem.TOO_LARGE, Span(path), what="the nesting", limit=limits.NESTING, advice=advice)
        raise SpecError([fault]) from None
