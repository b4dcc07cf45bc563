"""The `optdsl` command."""

import argparse
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(prog="optdsl")
    build = parser.add_subparsers(required=True).add_parser("build")
    build.add_argument("specs", nargs="*", type=Path)
    build.add_argument("-o", "--output", type=Path)
    build.add_argument("--check", action="store_true")
    args = parser.parse_args()

    from optdsl.build.output import OutputError, apply_changes, find_changes
    from optdsl.build.project import compile_specs, read_project
    from optdsl.codegen.package.printer import print_package
    from optdsl.compiler.diagnostics import SpecError

    project = read_project()
    try:
        changes = find_changes(print_package(compile_specs(args.specs or project.specs)), args.output or project.output)
        if args.check:
            return int(bool(changes.paths))
        apply_changes(changes)
    except (SpecError, OutputError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0
