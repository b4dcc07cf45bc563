"""`optdsl build`: compiles specs into a package, or says whether that package is current."""

from collections.abc import Sequence
from pathlib import Path

from optdsl.build.output import apply_changes, find_changes
from optdsl.build.project import compile_specs, read_project
from optdsl.cli.console import counted, say
from optdsl.codegen.package.printer import print_package

_MOST_NAMED = 10


def build(specs: Sequence[Path], output: Path | None, *, check: bool) -> int:
    if not specs or output is None:
        project = read_project()
        specs, output = specs or project.specs, output or project.output
    rules = compile_specs(specs)
    changes = find_changes(print_package(rules), output)
    what = ", ".join(compiled.rule.name for compiled in rules) if len(rules) <= 3 else counted(len(rules), "rule")
    if not changes.paths:
        say(f"{output} is up to date: {what}")
        return 0
    if check:
        for path in changes.paths[:_MOST_NAMED]:
            state = "left over" if path in changes.remove else "stale" if path.exists() else "missing"
            say(f"{state}: {path}", stderr=True)
        stale = counted(len(changes.paths), "file")
        say(f"{output} is out of date ({stale}): build it again without --check", "bold red", stderr=True)
        return 1
    apply_changes(changes)
    removed = f", {len(changes.remove)} removed" * bool(changes.remove)
    say(f"Built {what} into {output} ({counted(len(changes.write), 'file')} written{removed})")
    if dropped := [path.parent.name for path in changes.remove if path.name == "__init__.py"]:
        say(f"Removed {', '.join(dropped)}: a package holds only the rules of the specs that its last build was given")
    if not (name := output.resolve().name).isidentifier():
        say(f"warning: `import` cannot name {name!r}; call the folder something like my_optimizers", stderr=True)
    return 0
