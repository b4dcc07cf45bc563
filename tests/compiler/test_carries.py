"""What the compiler sees of how a state carries its old value."""

import pytest

from optdsl.build.project import compile_specs
from optdsl.compiler.proofs.carries import state_carries
from tests.support.spec_text import write


@pytest.mark.parametrize(
    ("update", "decays", "is_extreme"),
    [
        ("g", set(), False),
        ("m if step > 5 else g", set(), False),
        ("ema(m, g, beta)", {"beta"}, False),
        ("lerp(m, g, 1 - beta)", {"beta"}, False),
        ("lerp(g, m, beta)", {"beta"}, False),
        ("lerp(m, g, 0.25)", {0.75}, False),
        ("ema(m, g, beta if step > 1 else 0.0)", {"beta", 0.0}, False),
        ("ema(m, g, beta * beta)", {None}, False),
        ("sqrt(m * m + g * g)", {None}, False),
        ("m + g * g", {1.0}, False),
        ("clamp(m + g, -beta, beta)", {1.0}, False),
        ("maximum(beta * m, abs(g))", {"beta"}, False),
        ("maximum(m, g)", set(), True),
        ("minimum(g, m) if step > 1 else g", set(), True),
        ("where(g > m, g, m)", set(), True),
    ],
)
def test_decays_and_extremes(tmp_path, update, decays, is_extreme):
    text = f"""
    @rule
    def Mine(p, g, step, m, *, lr=0.1, beta=0.9):
        m = {update}
        p = p - lr * m
    """
    method = compile_specs([write(tmp_path, text)])[0].rule.step
    found, extreme, _ = state_carries(method).get("m", ((), False, ()))
    assert {method[d].detail.hyperparameter if d in method.definitions else d for d in found} == decays
    assert extreme == is_extreme
