"""A user's specs. They train nothing well, but use every shape and operation of the language."""

from optdsl.lang import (
    Cols,
    Matrix,
    Rows,
    Scalar,
    Shared,
    Weights,
    abs,
    amax,
    atan2,
    bfloat16,
    clamp,
    cos,
    dot,
    exp,
    finfo,
    inf,
    is_new,
    isfinite,
    lerp,
    log,
    maximum,
    mean,
    minimum,
    norm,
    pi,
    rms,
    rsqrt,
    rule,
    sigmoid,
    sign,
    sqrt,
    sum,
    tanh,
    total,
    where,
)


@rule(positional=["use_triton"])
def Elementwise(
    p, g, step, average, peak, *, lr=0.01, betas=(0.9, 0.99), curve="hard", bounds=None, centre=True, decay: float
):
    """Every operation on elements, and every kind of hyperparameter."""
    assert lr >= 0 and 0 <= betas[0] < 1 and curve in ("hard", "soft")
    g = where(isfinite(g), g, 0.0)
    if centre and p.ndim > 1:
        g = g - mean(g)
    average = g if is_new(average) else lerp(g, average, betas[0])
    if betas[1] != 0:
        peak = maximum(betas[1] * peak, abs(g))
        average = average * rsqrt(1 + peak**2)
    if curve == "soft":
        update = tanh(average) + sigmoid(g) * atan2(average, 1 + g * g) + log(1 + exp(-abs(g))) * cos(pi * g)
    else:
        update = sign(average)
    update += (g % 0.3 + g // 0.7 + sign(p)) / 8
    ratio = norm(p) / (rms(update) + amax(g * g) + finfo(p).eps)
    if isinstance(bounds, tuple):
        ratio = clamp(ratio, bounds[0], bounds[1])
    warm = step / 3 if step % 4 < 3 or not centre else 1 + step // 4
    p = p - lr * minimum(warm, inf) * (ratio * update + decay * p)


@rule
def Shaped(p, g, z: Weights, rows: Rows, cols: Cols, seen: Scalar, energy: Shared, *, lr=0.01, blend=0.5):
    """Every kind of state, a sum over the model, and further methods."""
    if is_new(z):
        z = p
    if is_new(energy):
        energy = 1.0
    energy = 0.5 * energy + total(dot(g, g) / p.numel())
    seen = seen + sum(abs(g)) / p.shape[0]
    if p.ndim >= 2:
        rows = lerp(rows, mean(g * g, dim=-1), 0.5)
        cols = lerp(cols, amax(abs(g), dim=-2), 0.5)
        g = g / (sqrt(rows / mean(rows, dim=-2)) * cols)
    z = z - lr * g / sqrt(energy + seen)
    p = lerp(p, z, blend)


@Shaped.method
def eval(p, z: Weights, *, blend):
    p = p + blend * (p - z)


@Shaped.method
def train(p, z: Weights, *, blend):
    p = (p + blend * z) / (1 + blend)


@Shaped.method
def observe(p, g, seen: Scalar):
    seen = seen + norm(g)


@rule
def Products(p: Matrix, g, momentum, *, lr=0.01, turns=2):
    """Matrix products in a counted loop, and a cast."""
    assert p.ndim >= 2
    momentum = 0.5 * momentum + bfloat16(g)
    x = momentum / norm(momentum)
    for _ in range(turns):
        x = 1.5 * x - 0.5 * (x @ x.mT) @ x
    p = p - lr * x
