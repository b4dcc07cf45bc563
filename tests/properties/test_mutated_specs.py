"""A mutated spec builds and runs, or gets a diagnostic. It never gets a traceback."""

import inspect

import torch

from optdsl.compiler.diagnostics import SpecError
from optdsl.compiler.frontend.file_scope import Files
from optdsl.compiler.frontend.parse import parse_file
from optdsl.compiler.lints import lint
from tests.properties.mutations import mutated_spec
from tests.support.spec_text import built, write

SEEDS = range(200)


def outcome(folder, seed, backend="eager"):
    path = write(folder, mutated_spec(seed), f"mutant_{seed}.py")
    try:
        package = built(path)
    except SpecError as error:
        assert all(f"{path}:{found.span.line}:" in str(found) and found.help for found in error.diagnostics)
        return "diagnosed"
    (rule,) = parse_file(path, Files())
    lint(rule)
    cls = getattr(package, rule.name)
    required = {own.name: 0.5 for own in rule.hyperparameters if not own.has_default}
    assert inspect.signature(cls).parameters.keys() >= required.keys()
    generator, result = torch.Generator().manual_seed(seed), "refused"
    for shape in [(4, 3), (5,), (2, 3, 4)]:
        p = torch.randn(shape, generator=generator)
        try:
            optimizer = cls([p], backend=backend, chunks=1, **required)
        except ValueError as error:  # an assertion of the rule's, or a rank that it cannot take
            assert str(error).startswith(f"{rule.name}: ")
            continue
        for _ in range(2):
            p.grad = torch.randn(shape, generator=generator)
            optimizer.step()
        assert optimizer.backends_used == {backend}
        for method in rule.methods[1:]:
            getattr(optimizer, method.name)()
        result = "ran"
    return result


def test_every_mutant_runs_or_is_diagnosed(tmp_path):
    outcomes = []
    for seed in SEEDS:
        try:
            outcomes.append(outcome(tmp_path, seed))
        except Exception as error:
            error.add_note(f"seed {seed}:\n{mutated_spec(seed)}")
            raise
    assert min(outcomes.count("ran"), outcomes.count("diagnosed")) > len(SEEDS) / 4
