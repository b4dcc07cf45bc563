"""Conditions, loops, helpers and constants."""

import math
import sys

import pytest

from optdsl.compiler.diagnostics import SpecError
from tests.support.spec_text import stepped, write

BACKENDS = ["eager", "c"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_conditions_work_at_every_level(define, backend):
    levels = {
        "constant": "2",
        "group": "lr",
        "count": "step",
        "whole": "amax(g)",
        "row": "amax(g, dim=-1)",
        "each": "g",
    }
    branches = "".join(
        f"""
    if 0 < {x} <= 1:
        {name} += 1
    elif {x} > 1 and not {x} > 2 or {x} == 9:
        {name} += 2
    else:
        {name} += 3 if {x} > 0 else 4"""
        for name, x in levels.items()
    )
    cls = define(f"@rule\ndef R(p, g, step, {', '.join(levels)}, *, lr=9.0):{branches}")
    p, optimizer = stepped(cls, [[0, 0], [0, 0]], [[-1, 1], [2, 3]], backend=backend)
    found = {name: optimizer.state[p][name].flatten().tolist() for name in levels}
    whole = {"constant": [2] * 4, "group": [2] * 4, "count": [1] * 4, "whole": [3] * 4}
    assert found == whole | {"row": [1, 1, 3, 3], "each": [4, 1, 2, 3]}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_side_not_taken_leaks_nothing(define, backend):
    cls = define("""
        @rule
        def R(p, g, step, *, lr=0.0, clip=None, pair=()):
            p = sqrt(g) / g if g > 0 else 1
            p += 1 / lr + log(lr) + lr**-1.5 + 1 % lr + exp(1e9 - lr) if lr > 0 else 10
            p += 1 / (step - 1) + sqrt(-step) if step > 1 else 100
            p += 1 / 0 if clip is not None and clip > 0 else 1000
            if pair:
                p += pair[3]
    """)
    assert stepped(cls, [0, 0, 0], [-1, 0, 4], backend=backend)[0].tolist() == [1111, 1111, 1110.5]


def test_and_and_or_give_one_of_their_operands(define):
    cls = define("@rule\ndef R(p, g, *, scale=None):\n    p = (scale or 5) * (g and 2)")
    assert stepped(cls, [0, 0], [0, 7])[0].tolist() == [0, 10]
    assert stepped(cls, [0, 0], [0, 7], scale=3)[0].tolist() == [0, 6]


def test_every_operator_has_its_augmented_assignment(define):
    lines = "".join(f"    p {operator}\n" for operator in ("+= g", "*= 3", "-= 2", "**= 2", "/= 4", "%= 14", "//= 2"))
    assert stepped(define(f"@rule\ndef R(p, g):\n{lines}"), [1], [3])[0].item() == 5


def test_a_bare_return_ends_the_step_with_what_was_assigned(define):
    cls = define("""
        @rule
        def R(p, g, step):
            p += 1
            if step == 1:
                return
            if g < 0:
                return None
            p += 10
    """)
    assert stepped(cls, [0, 0], [1, -1], [1, -1])[0].tolist() == [12, 2]


def test_any_name_may_be_reassigned_or_hide_an_operation(define):
    cls = define("""
        @rule
        def R(p, g, sum, *, lr=1.0, sign=3.0, betas=(1, 2)):
            lr = 2 * lr
            betas = betas[1]
            sqrt = abs(g)
            sum += sqrt
            root = rsqrt
            p = sum * lr * sign * betas * root(4)
    """)
    assert stepped(cls, [0], [-5])[0].item() == 30


def test_helpers_return_values_and_tuples_from_anywhere(define):
    cls = define("""
        SCALE = 10
        LOW, HIGH = -SCALE / 10, 2 * pi

        def held(x, low=LOW, *, high=HIGH):
            if x < low:
                return low, 1
            elif x > high:
                return high, 2
            return x, 0

        def added(first, *others):
            for other in others:
                first += other
            return first

        @rule
        def R(p, g):
            value, side = held(g)
            p = added(value, *(side * SCALE, later(0)))

        def later(x):
            return x + 100
    """)
    assert stepped(cls, [0, 0, 0], [-3, 1, 9])[0].tolist() == [109, 101, 2 * math.pi + 20 + 100]


def test_a_constant_is_what_it_was_where_the_rule_is_defined(define):
    cls = define("""
        SIZE = 2

        @rule
        def R(p, g, *, lr=SIZE, huge=10**400):
            p = lr * SIZE + (huge == inf)

        SIZE = 5
    """)
    assert stepped(cls, [0], [0])[0].item() == 5


def test_loops_may_reuse_the_name_of_an_index(define):
    cls = define("""
        @rule
        def R(p, g, *, n=3):
            for _ in range(2):
                for _ in range(n):
                    for _ in range(n):
                        p += g
    """)
    assert stepped(cls, [0], [1])[0].item() == 18


def test_helpers_and_constants_come_from_files_beside_the_spec(define, tmp_path, monkeypatch):
    write(tmp_path, "FACTOR = 3\ndef tripled(x):\n    return FACTOR * abs(x)", "beside.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "beside", raising=False)
    cls = define("""
        import beside
        from beside import tripled as thrice
        from optdsl import lang

        @lang.rule
        def R(p, g):
            p = lang.ema(thrice(g), beside.tripled(beside.FACTOR), 0.5)
    """)
    assert stepped(cls, [0], [-1])[0].item() == 6


def test_a_helper_takes_helpers_and_brings_its_assertions(define):
    cls = define("""
        def twice(function, x, scale):
            assert scale > 0
            return function(function(x)) * scale

        @rule
        def R(p, g, *, lr=1.0, root=True):
            p = twice(sqrt if root else abs, g, lr)
    """)
    assert [stepped(cls, [0], [16], root=root)[0].item() for root in (True, False)] == [2, 16]
    with pytest.raises(ValueError, match="lr=0"):
        stepped(cls, [0], lr=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_loops_count_as_in_python(define, backend):
    cls = define("""
        @rule
        def R(p, g, *, n=3):
            for a, b in ((1, 2), (3, 4)):
                p += a * b
            for i in range(5, 0, -2):
                p += i
            for i in range(1, n, 2):
                for j in range(n):
                    p = p * 0.5 + g * i + j if g > 0 else p - 1
    """)
    for n in (0, 1, 4):
        expected = []
        for g in (2, -2):
            p = 23
            for i in range(1, n, 2):
                for j in range(n):
                    p = p * 0.5 + g * i + j if g > 0 else p - 1
            expected.append(p)
        assert stepped(cls, [0, 0], [2, -2], backend=backend, n=n)[0].tolist() == expected
    with pytest.raises(ValueError, match=r"whole number, but got n=2\.5"):
        stepped(cls, [0], n=2.5)


def test_a_loop_does_not_take_a_name_for_none_in_every_turn(define):
    with pytest.raises(SpecError, match="None"):
        define("""
            @rule
            def R(p, g, *, n=3):
                last = None
                for _ in range(n):
                    p += g if last is None else 10 * last
                    last = g
        """)
