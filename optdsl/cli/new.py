"""`optdsl new`: writes a working spec, from a small example or from a copy of a rule."""

import ast
import importlib.util
import keyword
import re
import shlex
import textwrap
import unicodedata
from pathlib import Path

import click

from optdsl.cli.console import say
from optdsl.cli.rules import Request, read_request
from optdsl.compiler.docstrings import read_docstring
from optdsl.compiler.frontend.source import Source, read_source
from optdsl.report.specs import catalogue

_NOTES = """\
# A rule takes the parameter, its gradient, then its state, which starts at zero (`step` counts from 1).
# Hyperparameters follow the `*`, and an `assert` on them becomes the constructor's ValueError.
# What the parameter and the state hold at the end is stored: there is no `return`.
"""

_EXAMPLE = f'''\
"""The {{name}} optimizer."""

from optdsl.lang import debias, decay, ema, rule, sqrt


{_NOTES}@rule
def {{name}}(p, g, step, exp_avg, exp_avg_sq, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
    """The average gradient over its root mean square. This text becomes the class's docstring."""
    beta1, beta2 = betas
    assert lr >= 0 and eps > 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    # Arithmetic is elementwise; `norm`, `mean` and `sum` reduce over one parameter.
    exp_avg = ema(exp_avg, g, beta1)  # beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    update = debias(exp_avg, beta1, step) / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)
    p = decay(p, lr, weight_decay) - lr * update
'''


def new(name: str, like: str | None, output: Path | None) -> int:
    name = unicodedata.normalize("NFKC", name)  # as Python reads an identifier
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise click.UsageError(f"{name!r} cannot name a class: give a name such as MyRule, and the file with -o")
    text = _EXAMPLE.format(name=name) if like is None else _copy(like, name)
    if sum(_defines(node) == name for node in ast.parse(text).body) > 1 or name in _imported(ast.parse(text)):
        raise click.UsageError(f"the spec already uses '{name}' for something else: choose another name")
    path = output or Path(_module_name(name) + ".py")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        reason = "it exists already" if path.exists() else error.strerror
        raise click.ClickException(f"cannot write {path}: {reason}. Name another file with -o") from None
    shown = shlex.quote(str(path))
    say(f"Wrote {path}. Edit it, then:\n")
    say(f"  optdsl check --run {shown}\n  optdsl explain {shown}\n  optdsl compare {shown} AdamW")
    say(f"  optdsl build {shown} -o my_optimizers")
    return 0


def _module_name(name: str) -> str:
    """A file called `random.py` would hide Python's own module from every script beside it."""
    stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", name).lower()
    found = importlib.util.find_spec(stem)
    is_ours = found is None or Path(found.origin or "").absolute() == Path(f"{stem}.py").absolute()
    return stem if is_ours and not keyword.iskeyword(stem) else f"{stem}_rule"


def _defines(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def _imported(tree: ast.Module) -> list[str]:
    return [alias.name for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names]


def _names(*nodes: ast.AST) -> set[str]:
    """The names that these statements take from their file."""
    names: set[str] = set()
    for node in nodes:
        inside = list(ast.walk(node))
        own = {n.arg for n in inside if isinstance(n, ast.arg)}
        own |= {n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        names |= {n.id for n in inside if isinstance(n, ast.Name)} - own
    return names


def _copy(like: str, name: str) -> str:
    """The rule with its methods, and the helpers, constants and imports that they need."""
    request = read_request(like) if like.isidentifier() else None
    if not isinstance(request, Request) or request.name not in catalogue():
        raise click.UsageError(f"--like takes a rule of the catalogue, not '{like}': see `optdsl list`")
    source, original = read_source(request.path), request.name
    functions = [node for node in source.tree.body if isinstance(node, ast.FunctionDef)]
    rule = next(node for node in functions if node.name == original)
    methods = [node for node in functions if f"{original}.method" in map(ast.unparse, node.decorator_list)]
    kept: list[ast.stmt] = [rule, *methods]
    while more := [node for node in source.tree.body if node not in kept and _defines(node) in _names(*kept)]:
        kept += more
    imports = ", ".join(imported for imported in _imported(source.tree) if imported in _names(*kept))
    pieces = [f'"""The {name} optimizer, which began as a copy of {original}."""\n\nfrom optdsl.lang import {imports}']
    for node in (node for node in source.tree.body if node in kept):
        lines = list(source.lines[node.lineno - 1 : node.end_lineno])
        if node is rule:
            lines = [_NOTES + "@rule", *_renamed(source, rule, name)]
        elif node in methods:
            lines = [f"@{name}.method", lines[0].partition("  # noqa")[0], *lines[1:]]
        pieces.append("\n".join(lines))
    return "\n\n\n".join(pieces) + "\n"


def _renamed(source: Source, rule: ast.FunctionDef, name: str) -> list[str]:
    """The docstring keeps only the arguments: the original's example and paper would not be true of the copy."""
    heading = list(source.lines[rule.lineno - 1 : rule.body[0].lineno - 1])
    heading[0] = heading[0].replace(f"def {rule.name}(", f"def {name}(")
    arguments = [
        textwrap.fill(f"{argument}: {meaning}", 120, initial_indent=" " * 8, subsequent_indent=" " * 12)
        for argument, meaning in read_docstring(ast.get_docstring(rule) or "").arguments.items()
    ]
    docstring = [f'    """A variant of {rule.name}.', "", "    Args:", *arguments, '    """']
    return [*heading, *docstring, *source.lines[rule.body[0].end_lineno : rule.end_lineno]]
