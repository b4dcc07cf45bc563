"""Terminal output. Nothing that passes through here is read as markup, so users' text stays text."""

import importlib.util
import sys
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from optdsl.compiler.diagnostics import Diagnostic

_PIPE_WIDTH = 1000  # a pipe gets whole lines


def console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else _PIPE_WIDTH
    )


def _printable(text: str) -> str:
    """A docstring or a file name may hold a terminal's escape sequences."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def say(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    console(stderr=stderr).print(Text(_printable(text), style), soft_wrap=True)


def show_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        text, colour = Text(_printable(str(diagnostic))), "red" if diagnostic.severity == "error" else "yellow"
        text.highlight_regex(r"\A.*", "bold")
        text.highlight_regex(rf"(?m)(?<=\d: ){diagnostic.severity}:|\^+$", f"bold {colour}")
        text.highlight_regex(r"(?m)^  help:", "cyan")
        console(stderr=True).print(text, end="\n\n", soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: Sequence[int] = ()) -> None:
    """`numbers` are the columns that stand flush right."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for position, heading in enumerate(headings):
        is_number = position in numbers
        table.add_column(Text(heading), justify="right" if is_number else "left", no_wrap=is_number or not position)
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    with (out := console()).capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def progress_bar() -> Progress:
    """On standard error, and only where that is a terminal."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise click.ClickException(f"this needs {module}, from optdsl's extra '{extra}': pip install {module}")
