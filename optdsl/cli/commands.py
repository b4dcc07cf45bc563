"""The commands and their options. Each imports its work when it runs, which keeps `--help` quick."""

import re
from pathlib import Path

import click

_PATH = click.Path(path_type=Path)
_BACKENDS = ("eager", "triton", "c")
_COUNT = click.IntRange(min=1)
_RULE_FORMS = """\b
RULE is a name from the catalogue, a spec file, or FILE:NAME.
Settings follow in brackets: "AdamW(amsgrad=True)", "mine.py(lr=0.01)".
"""


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="optdsl", message="optdsl %(version)s")
def optdsl() -> None:
    """Compile update rules into PyTorch optimizers with fused kernels."""


@optdsl.command()
@click.argument("name")
@click.option("--like", metavar="RULE", help="Start from a copy of this rule of the catalogue.")
@click.option("-o", "--output", type=_PATH, metavar="FILE", help="The file to write.  [default: NAME in lower case]")
def new(name: str, like: str | None, output: Path | None) -> int:
    """Write a working spec to start from."""
    from optdsl.cli.new import new

    return new(name, like, output)


@optdsl.command(epilog=_RULE_FORMS)
@click.argument("specs", nargs=-1, metavar="[RULE or FOLDER]...")
@click.option("--run", is_flag=True, help="Also run each back end against float64, and through the contract suite.")
@click.option("--backend", type=click.Choice(_BACKENDS), multiple=True, help="Run only this one. May be repeated.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def check(specs: tuple[str, ...], run: bool, backend: tuple[str, ...], strict: bool) -> int:
    """Find the faults of specs, and what is legal but suspect.

    With no argument, checks the specs that `optdsl build` would build.
    """
    from optdsl.cli.check import check

    return check(specs, run=run or bool(backend), backends=backend, strict=strict)


@optdsl.command()
@click.argument("specs", nargs=-1, type=_PATH, metavar="[SPEC or FOLDER]...")
@click.option("-o", "--output", type=_PATH, metavar="FOLDER", help="The package to write.")
@click.option("--check", is_flag=True, help="Write nothing, and fail if the package is stale.")
def build(specs: tuple[Path, ...], output: Path | None, check: bool) -> int:
    """Compile specs into an importable package.

    What is not given comes from [tool.optdsl] in pyproject.toml; without that, specs/ is built into generated/.
    """
    from optdsl.cli.build import build

    return build(specs, output, check=check)


def _shape(context: click.Context, option: click.Parameter, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d{0,11}([,x] ?[1-9]\d{0,11}){0,7}", text, re.ASCII):
        raise click.BadParameter("write positive sizes, as in 768 or 768,3072")
    return tuple(map(int, re.findall(r"\d+", text)))


@optdsl.command(epilog=_RULE_FORMS)
@click.argument("rule")
@click.option("--latex", is_flag=True, help="Print an algorithm block for a paper.")
@click.option("--code", type=click.Choice(_BACKENDS), help="Print the generated source.")
@click.option(
    "--shape", default="1024,1024", metavar="SIZES", callback=_shape, help="The parameter to count bytes for."
)
def explain(rule: str, latex: bool, code: str | None, shape: tuple[int, ...]) -> int:
    """Show a rule's mathematics, state and memory traffic."""
    if latex and code:
        raise click.UsageError("give --latex or --code, not both")
    from optdsl.cli.explain import explain

    return explain(rule, shape, latex=latex, code=code)


@optdsl.command(epilog=_RULE_FORMS)
@click.argument("rules", nargs=-1, required=True, metavar="RULE...")
@click.option("-o", "--output", type=_PATH, default="compare.png", metavar="FILE", help="The PNG to write.")
@click.option("--steps", type=_COUNT, default=200, metavar="N", help="Steps of each run.")
def compare(rules: tuple[str, ...], output: Path, steps: int) -> int:
    """Race rules on test surfaces and on a small transformer.

    Each rule's `lr` is tuned for each problem, unless its settings give one.
    """
    if output.suffix.lower() != ".png":
        raise click.UsageError(f"the picture is a PNG, so {output} must end in .png")
    from optdsl.cli.console import require

    require("matplotlib", "plot")
    from optdsl.cli.compare import compare

    return compare(rules, output, steps)


@optdsl.command(epilog=_RULE_FORMS)
@click.argument("rules", nargs=-1, required=True, metavar="RULE...")
@click.option("--layers", type=_COUNT, default=4, metavar="N", help="Transformer blocks; GPT-2 has 12.")
@click.option("--width", type=_COUNT, default=768, metavar="N", help="Their width.")
@click.option("--steps", type=_COUNT, default=20, metavar="N", help="Steps to time.")
@click.option("--backend", type=click.Choice(["auto", *_BACKENDS]), default="auto", help="What runs the rule.")
@click.option("--device", metavar="DEVICE", help="Where to run.  [default: cuda if there is one, else cpu]")
def bench(rules: tuple[str, ...], layers: int, width: int, steps: int, backend: str, device: str | None) -> int:
    """Time a rule's step beside torch's fused AdamW."""
    from optdsl.cli.bench import bench

    return bench(rules, layers=layers, width=width, steps=steps, backend=backend, device=device)


@optdsl.command("list")
def list_rules() -> int:
    """List the rules of the catalogue."""
    from optdsl.cli.explain import list_rules

    return list_rules()


@optdsl.command()
def doctor() -> int:
    """Say which back ends work here, and how to get the others."""
    from optdsl.cli.doctor import doctor

    return doctor()
