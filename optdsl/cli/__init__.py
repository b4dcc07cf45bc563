"""The `optdsl` command. It exits with 0, with 1 for a fault in a spec or stale output, and with 2 for wrong usage."""

import io
import sys
from collections.abc import Sequence

import click

from optdsl.cli.commands import optdsl

_INTERRUPTED = 130  # as a shell reports SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Greek name must not end a run in an ASCII locale
    try:
        return int(optdsl.main(arguments, prog_name="optdsl", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return _INTERRUPTED
    except Exception as error:
        if (status := _report(error)) is None:
            raise
        return status


def _report(error: Exception) -> int | None:
    """The exit status, if this is a fault of the user's. The compiler is imported only once one has come up."""
    from optdsl.build.output import OutputError
    from optdsl.build.project import UsageError
    from optdsl.cli.console import say, show_diagnostics
    from optdsl.compiler.diagnostics import SpecError

    if isinstance(error, SpecError):
        show_diagnostics(error.diagnostics)
        return 1
    if isinstance(error, OutputError | UsageError):
        say(f"Error: {error}", stderr=True)
        return 2 if isinstance(error, UsageError) else 1
    return None
