"""Places in a spec, faults found there, and how both are shown."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from optdsl.compiler.problems import Entry, Problem, Suspicion


@dataclass(frozen=True)
class Span:
    """A stretch of one source line. Lines and columns count from 1, in characters."""

    path: str
    line: int = 1
    column: int = 1
    width: int = 1
    text: str = ""

    @classmethod
    def of(cls, path: str, lines: tuple[str, ...], node: ast.AST) -> "Span":
        line = getattr(node, "lineno", 1)
        text = lines[line - 1] if line <= len(lines) else ""
        raw = text.encode(errors="replace")  # `ast` counts bytes of UTF-8
        start = len(raw[: getattr(node, "col_offset", 0)].decode(errors="ignore"))
        ends_here = getattr(node, "end_lineno", line) == line
        end = len(raw[: getattr(node, "end_col_offset", 0)].decode(errors="ignore")) if ends_here else len(text)
        return cls(path, line, start + 1, max(end - start, 1), text)


@dataclass(frozen=True)
class Diagnostic:
    code: str
    span: Span
    message: str
    help: str
    severity: str = "error"

    def __str__(self) -> str:
        span = self.span
        lines = [f"{span.path}:{span.line}:{span.column}: {self.severity}: {self.message} [{self.code}]"]
        if span.text.strip():
            number = str(span.line)
            indent = len(span.text[: span.column - 1].expandtabs(4))
            shown = "".join(c if c.isprintable() else "?" for c in span.text.expandtabs(4).rstrip())
            lines.append(f"  {number} | {shown}")
            lines.append(f"  {' ' * len(number)} | {' ' * indent}{'^' * span.width}")
        lines.append(f"  help: {self.help}")
        return "\n".join(lines)


def diagnose(entry: Entry, span: Span, **fields: object) -> Diagnostic:
    severity = "warning" if isinstance(entry, Suspicion) else "error"
    return Diagnostic(entry.code, span, entry.message.format(**fields), entry.help.format(**fields), severity)


def in_order(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Each once, by place."""
    return sorted(dict.fromkeys(diagnostics), key=lambda d: (d.span.path, d.span.line, d.span.column))


class SpecError(Exception):
    """Every fault found in the specs, in the order of their places."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(in_order(diagnostics))
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class FaultError(Exception):
    """One fault, raised where its place is not known. The interpreter adds the place and goes on."""

    def __init__(self, problem: Problem, **fields: object) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fields = fields
        self.span: Span | None = None  # set if the fault is reported later than it was found


class LimitError(FaultError):
    """A fault after which going on would only repeat it."""


class AlreadyReportedError(Exception):
    """A value that came out of a fault was used."""
