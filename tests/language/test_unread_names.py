"""Where paths meet, only a value that is read afterwards needs one shape and one kind."""

import textwrap

import pytest
import torch

from tests.support.spec_text import faults, import_file, stepped, write

HELPERS = """
def doubled(x, early):
    if early:
        return 2 * x, x @ x.mT
    return 2 * x, x.mT @ x
"""
# Each leaves `x` with no one shape or kind, and `y` twice the gradient. The number is the line where the paths meet.
MEETINGS = [
    ("x = g @ g.mT\nif step > 1:\n    x = g.mT @ g\ny = 2 * g", "shapes", 2),
    ("if norm(g) > 1:\n    x = g.mT\n    y = 2 * x.mT\nelse:\n    x = g\n    y = x + x", "shapes", 1),
    ("x = g.mT\ny = 2 * g\nif g > 0:\n    x = g", "shapes", 3),
    ("x = g.mT > 0\nif step > 1:\n    x = g > 0\ny = 2 * g", "shapes", 2),
    ("x = g\nif turns > 1:\n    if step > 1:\n        x = g.mT\ny = 2 * g", "shapes", 3),
    ("x = g if step > 1 else g.mT\ny = 2 * g", "shapes", 1),
    ("pair = (2 * g, g)\nif step > 1:\n    pair = (g + g, g.mT)\ny, x = pair", "shapes", 2),
    ("y, x = doubled(g, step < 2)", "shapes", None),
    ("x, y = g, 0\nfor _ in range(turns):\n    x = g.mT\n    y = y + x.mT", "shapes", 2),
    ("x, y = 'left', 0\nfor _ in range(turns):\n    x = g\n    y = y + x", "wrong-kind", 2),
    ("x, y = g, 0\nfor _ in range(turns):\n    x = (g, 1)\n    y = y + x[0]", "wrong-kind", 2),
    ("x, y = g, 0\nfor _ in range(turns):\n    y = y + g\n    x = None", "wrong-kind", 2),
    ("x, y = g, 0\nfor i in range(turns):\n    y = y + g\n    x = g\n    if i > 0:\n        x = g.mT", "shapes", 5),
    ("x, y = g, 0\nfor _ in range(turns):\n    y = y + g\n    for _ in range(turns):\n        x = g.mT", "shapes", 4),
]
FIRST_LINE = 2 + HELPERS.count("\n") + 2


def spec(folder, body, states=""):
    head = f"@rule\ndef R(p: Matrix, g, step, {states} *, turns=2):\n"
    return write(folder, HELPERS + head + textwrap.indent(body, "    "))


@pytest.mark.parametrize("ending", ["p = p - y", "x = y\np = p - x"])
@pytest.mark.parametrize("lines", [lines for lines, *_ in MEETINGS])
def test_a_value_that_nothing_reads_may_clash(tmp_path, lines, ending):
    g = torch.arange(-3.0, 3.0, dtype=torch.float64).view(2, 3)
    cls = import_file(spec(tmp_path, f"{lines}\n{ending}")).R
    assert torch.equal(stepped(cls, 0 * g, g, g)[0], -4 * g)


@pytest.mark.parametrize(("lines", "code", "line"), MEETINGS)
def test_reading_it_is_reported_once_where_the_paths_meet(tmp_path, lines, code, line):
    (fault,) = faults(spec(tmp_path, f"{lines}\np = p - y * sum(x)\np = p * norm(x)"))
    assert fault.code == code and (line is None or fault.span.line == FIRST_LINE + line - 1)
    assert code != "shapes" or ("rows" in fault.message and "cols" in fault.message)


def test_the_next_turn_counts_as_a_reader(tmp_path):
    (fault,) = faults(spec(tmp_path, "x = g\nfor _ in range(turns):\n    p = p - sum(x)\n    x = g.mT"))
    assert (fault.code, fault.span.line) == ("shapes", FIRST_LINE + 1)


@pytest.mark.parametrize(
    "lines",
    [
        "m = g @ g.mT\nif step > 1:\n    m = g.mT @ g",
        "m = g @ g.mT\nif step > 1:\n    return\nm = g.mT @ g",
        "m = g\nfor _ in range(turns):\n    m = g.mT",
    ],
)
def test_storing_counts_as_reading(tmp_path, lines):
    assert [fault.code for fault in faults(spec(tmp_path, lines, "m: Inferred,"))] == ["shapes"]
