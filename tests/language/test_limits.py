"""Past a limit a spec is refused with a diagnostic, and below it the work grows in step with the rule."""

import sys
from pathlib import Path

import pytest

from optdsl import lang
from optdsl.compiler import limits
from tests.support.spec_text import built, faults, stepped, write


def spec(lines, before="", arguments="lr=0.5"):
    return f"{before}\n@rule\ndef R(p, g, *, {arguments}):\n" + "".join(f"    {line}\n" for line in lines)


def helpers(count, call):
    return "def f0(x): return x\n" + "".join(f"def f{i + 1}(x): return {call.format(f'f{i}')}\n" for i in range(count))


def flags(count):
    return ", ".join(f"flag{index}=False" for index in range(count))


TOO_LARGE = {
    "file": ("the file", spec(["p -= g"], "#" * limits.FILE_BYTES)),
    "sum": ("the nesting", spec(["p = " + " + ".join("g" * 200)])),
    "sum that Python cannot parse": ("the nesting", spec(["p = " + " + ".join("g" * 20_000)])),
    "constants": ("the nesting", spec(["p = A"], "A = 1\n" + "A = A + 1\n" * 200)),
    "helpers": ("helpers that call helpers", spec(["p = f40(g)"], helpers(40, "{0}(x)"))),
    "doubling helpers": ("after inlining", spec(["p = f30(g)"], helpers(30, "{0}({0}(x))"))),
    "turns": ("turns to unroll", spec(["for _ in range(10**12): p -= g"])),
    "operations": ("number of operations", spec(["for _ in range(1000): p = p" + " * g" * 21])),
    "doubling tuples": ("items in a tuple", spec(["x = g", *["x = x, x"] * 60, "p = x == x"])),
    "doubling default": ("items in a tuple", spec(["p = g"], "A = 1\n" + "A = A, A\n" * 40, "a=A")),
    "arguments": ("number of arguments", spec(["p = g"], arguments=flags(limits.ARGUMENTS))),
    "stages": ("wait for one another", spec(["p = p / norm(p)"] * (limits.STAGES + 1))),
    "flags": ("pick a variant", spec([f"if flag{i}: p += g" for i in range(17)], arguments=flags(17))),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_what_is_too_large_is_refused_once(tmp_path, case):
    words, text = TOO_LARGE[case]
    (fault,) = faults(write(tmp_path, text))
    assert fault.code == "too-large" and words in fault.message


def test_a_flood_of_faults_is_cut_short_and_a_repeated_one_is_not_a_flood(tmp_path):
    lines = ["for _ in range(500): p = nameless", *(f"p = x{index}" for index in range(500))]
    assert len(faults(write(tmp_path, spec(lines)))) == limits.FAULTS


def chain(length):
    return spec(["x = g", *["x = x * lr + x"] * length, "p -= x"])


def test_a_thousand_statements_that_each_use_the_last_twice_build_and_run(tmp_path):
    cls = built(write(tmp_path, chain(1000))).R
    assert stepped(cls, [0], [1], lr=0.001)[0].item() == pytest.approx(-(1.001**1000))


def test_twice_the_statements_take_twice_the_calls(tmp_path):
    def calls(length):
        path, events = write(tmp_path, chain(length)), []
        sys.setprofile(lambda *event: events.append(None))
        try:
            assert faults(path) == []
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)  # loads the templates
    assert calls(200) < 2.1 * calls(100)


def test_the_manual_has_the_limits_right_and_names_everything_that_a_spec_can_import():
    manual = " ".join((Path(__file__).parents[2] / "docs" / "language.md").read_text().split())
    assert f"{limits.STATEMENTS:,} operations" in manual and f"{limits.FLAGS} conditions" in manual
    for name in (*lang.operations.__all__, *lang.helpers.__all__, *lang.types.__all__):
        assert f"`{name}`" in manual or f"`{name}(" in manual, name
