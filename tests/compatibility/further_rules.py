"""A user's specs for the parts of the language that those of user_rules.py do not reach.

They have no flags, so one run executes every line that is built from them, and each term moves the weights visibly.
"""

# ruff: noqa: N802

from optdsl.lang import Scalar, abs, amax, bfloat16, ema, finfo, log, mean, rule, sqrt, sum


@rule
def Conditions(p, g, step, square, score: Scalar, *, lr=0.01, beta=0.9, power=1.5):
    """Powers, logic, conditions as numbers and a cast, both on elements and once for each parameter."""
    square = ema(square, g * g, beta)
    inside = g > -0.5 and g < 0.25
    outside = g < -1 or g > 0.5
    update = abs(g) ** power + inside - 2 * outside + (not g > 0) / 2 + 128 * (g - bfloat16(g))
    middle = step > 1 and step < 6
    ends = step < 3 or step > 6
    score = beta**step + middle + 2 * ends + (not step > 4) / 2 + 512 * (step / 7 - bfloat16(step / 7)) + score / 2
    limits = log(finfo(p).max) - log(finfo(p).tiny) + log(-finfo(p).min) + log(finfo(square).eps)
    p = p - lr * (update + sqrt(square) + score / 4 + limits / 256)


@rule
def Stacks(p, g, *, lr=0.01):
    """A value for each matrix of a stack, which elements, rows and the whole parameter read."""
    assert p.ndim >= 2
    rows = sum(g * g, dim=-1)
    peak = amax(rows, dim=-2)
    p = p - lr * (g / peak + sum(rows / peak, dim=-2) / 8 + mean(peak) / 8)
