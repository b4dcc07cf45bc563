"""Generated code can be read beside its spec: names say what they hold, and each statement stands above its code."""

import ast
import re
from pathlib import Path

import pytest

from optdsl.build.project import compile_specs
from optdsl.codegen.names import identifier
from optdsl.codegen.package.printer import print_rule
from optdsl.codegen.text import LINE_LENGTH
from optdsl.codegen.wrapping import wrap_python
from optdsl.compiler import operations as op
from tests.support.spec_text import built, stepped, write

ROOT = Path(__file__).parents[2]
FILES = ["step.c", "step_triton.py", "step_eager.py"]
_ASSIGNED = re.compile(r"^ +(?:const \w+ )?(\w+) = ", re.MULTILINE)
_NOUNS = {"added", "choice", "condition", "difference", "largest", "product", "quotient", "reduced", "root", "value"}


def printed(tmp_path, text):
    (compiled,) = compile_specs([write(tmp_path, text)])
    return print_rule(compiled)


def quoted_above(source, code):
    """The nearest quotation before the last line that matches `code`."""
    lines = source.split("\n")
    at = max(i for i, line in enumerate(lines) if re.search(code, re.split("#|//", line)[0]))
    return next(found[1] for line in reversed(lines[:at]) if (found := re.fullmatch(r" +(?:#|//) > (.*)", line)))


def test_no_variable_in_the_catalogue_is_named_after_an_operation_or_told_apart_by_a_counter():
    vague = _NOUNS | {value.name for value in vars(op).values() if isinstance(value, op.Operation)}
    vague -= {op.IDENTITY.name, op.STEP.name}  # a parameter has just one of each
    for compiled in compile_specs([ROOT / "specs"]):
        statements = [statement for method in compiled.rule.methods for statement in method.statements]
        authors = {identifier(name) for s in statements for name in (s.name, s.hint) if name}
        authors |= {f"new_{name}" for name in authors} | {own.name for own in compiled.rule.hyperparameters}
        for file, source in print_rule(compiled).items():
            names = set(_ASSIGNED.findall(source)) if file.endswith((".c", "_triton.py", "_eager.py")) else set()
            for name in names - authors:
                stem = re.sub(r"_\d+$", "", name)
                # A helper that is called twice repeats its author's names, and those that are made from them.
                repeats = any(stem.startswith(f"{own}_") and f"{own}_1" in names for own in authors)
                is_numbered = stem != name and stem in names and not repeats
                assert stem in authors or not (stem in vague or is_numbered), f"{compiled.rule.name}, {file}: {name}"


ADAM = """
    def shrink(x, lr):
        return x * (1 - lr * lr * lr * lr)

    @rule
    def R(p, g, step, m, v, *, lr=0.1, beta1=0.9, beta2=0.99):
        m = ema(m, g, beta1)  # the first moment
        v = ema(v, g * g, beta2); half = (m + v) * (m + v)
        if lr > 0:
            p = shrink(p, lr) - debias(m, beta1, step) / debias(v, beta2, step) * half
"""


@pytest.mark.parametrize("file", FILES)
def test_the_rules_statement_stands_once_above_its_code(tmp_path, file):
    source = printed(tmp_path, ADAM)[file]
    assert quoted_above(source, "new_m = ") == "m = ema(m, g, beta1)"
    assert quoted_above(source, "new_v = ") == "v = ema(v, g * g, beta2)"
    assert quoted_above(source, "m_plus_v = ") == quoted_above(source, "half = ") == "half = (m + v) * (m + v)"
    assert source.count("> half = ") == 1 and "> if lr > 0: ..." in source
    for code in ("new_p = ", r"lr \* lr"):  # the second is the helper's
        assert quoted_above(source, code).startswith("p = shrink(p, lr) - ")


@pytest.mark.parametrize("file", FILES[:2])
def test_a_hoisted_value_is_named_for_its_role_and_its_load_shows_its_expression(tmp_path, file):
    loads = dict(re.findall(r"(\w+) = .*slot.*  (?:#|//) = (.*)", printed(tmp_path, ADAM)[file]))
    assert loads == {
        "shrink_factor": "1 - lr**2 * lr * lr",
        "beta1_debias_factor": "1 / (1 - beta1**step)",
        "beta2_debias_factor": "1 / (1 - beta2**step)",
    }


@pytest.mark.parametrize("file", FILES)
def test_a_wide_expression_is_wrapped_and_gets_no_variables(tmp_path, file):
    terms = " + ".join(f"sqrt(g * {k} + p) / (p - {k})" for k in range(2, 12))
    source = printed(tmp_path, f"@rule\ndef R(p, g):\n    p = {terms}")[file]
    own = {name for name in _ASSIGNED.findall(source) if "__" not in name} - {"block", "span", "od_gradient_factor"}
    assert own == {"p", "g", "new_p"}
    assert max(map(len, source.split("\n"))) <= LINE_LENGTH


@pytest.mark.parametrize(
    "statement",
    [
        "x = {0} - ({0} - {0}) * f({0}, g({0} / {0}, {0})) if a or b else {0} < {0}",
        "x, y = {0}, {0}",
        "f(block, 3, not ({0} and {0}))",
        "if ({0} and a) or {0}:\n        pass",
        "for _ in f({0} + {0}):\n        pass",
        "x = [\n        {0} or {0},\n    ]",
        "x = f(\n        flag=bool({0} or {0}),\n    )",
        "x = f({0})  # = 1 + {0}",
    ],
)
def test_wrapping_keeps_the_meaning(statement):
    source = f"# mark\ndef f():\n    {statement.format('a_long_name' * 5)}\n"
    wrapped = wrap_python(source)
    assert ast.dump(ast.parse(wrapped)) == ast.dump(ast.parse(source))
    assert max(map(len, wrapped.split("\n"))) <= LINE_LENGTH < max(map(len, source.split("\n")))


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_a_deep_expression_stays_within_what_compilers_take(tmp_path, backend):
    """Without variables it would pass Python's 200 parentheses, and C's macros would double it 300 times."""
    helper = "def deepen(x, g): return " + "abs(g + " * 10 + "x" + ")" * 10
    text = f"{helper}\n@rule\ndef R(p, g):\n    p = " + "deepen(" * 30 + "p" + ", g)" * 30
    assert stepped(built(write(tmp_path, text)).R, [1], [2], backend=backend)[0].item() == 601
