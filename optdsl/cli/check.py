"""`optdsl check`: every fault and warning of some specs. It writes nothing."""

from collections.abc import Sequence

from optdsl.build.project import compile_specs, read_project, spec_files
from optdsl.cli.composed import compile_composition, parse_composition
from optdsl.cli.console import counted, say, show_diagnostics
from optdsl.cli.rules import Chosen, Composition, Request, read_request, with_settings
from optdsl.compiler.diagnostics import Diagnostic, SpecError, in_order
from optdsl.compiler.frontend.file_scope import Files
from optdsl.compiler.frontend.parse import parse_file
from optdsl.compiler.lints import lint
from optdsl.compiler.rule import Rule
from optdsl.report.costs import DEFAULT_SHAPE


def check(specs: Sequence[str], *, run: bool, backends: Sequence[str], strict: bool) -> int:
    given = list(map(read_request, specs)) or [Request(path, None, {}) for path in read_project().specs]
    requests = [request for request in given if isinstance(request, Request)]
    found: list[Diagnostic] = []
    rules: list[Chosen] = []
    try:
        every = compile_specs([request.path for request in requests])  # together, to find a name used twice
    except SpecError as error:
        every, found = [], list(error.diagnostics)
    compiled = {one.rule.name: one for one in every}
    for request in requests:
        parsed, is_whole = dict[str, Rule](), True
        for path in spec_files(request.path):
            try:
                parsed |= {rule.name: rule for rule in parse_file(path, Files())}
            except SpecError:  # reported above
                is_whole = False
        for name in request.select(list(parsed)) if is_whole and parsed else parsed:
            found += lint(parsed[name])
            rules += [with_settings(compiled[name], request.settings)] if name in compiled else []
    for composition in (request for request in given if isinstance(request, Composition)):
        try:
            rule = parse_composition(composition.expression, composition.spec)
            rules.append(with_settings(compile_composition(rule), composition.settings))
            found += lint(rule)
        except SpecError as error:
            found += error.diagnostics
    for chosen in rules:
        if chosen.settings and not Chosen(chosen.compiled, {}).refusal(DEFAULT_SHAPE):
            chosen.require_fit(DEFAULT_SHAPE)

    diagnostics = in_order(found)
    show_diagnostics(diagnostics)
    errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
    warnings = len(diagnostics) - errors
    counts = f"{counted(errors, 'error')}, {counted(warnings, 'warning')}"
    if errors:
        say(counts, "bold red")
        return 1
    what = ", ".join(chosen.title for chosen in rules) if len(rules) <= 3 else counted(len(rules), "rule")
    say(f"{what}: {counts}", "yellow" if warnings else "green")
    passed = not (strict and warnings)
    if run:
        from optdsl.cli.trial import run_trials  # imports torch

        passed &= run_trials(rules, backends)
    return int(not passed)
