"""A user's specs with decompositions, matrix state, draws, timed branches and modifiers.

Their results hang on no sign or order that a decomposition is free to choose.
"""

# ruff: noqa: N802

from optdsl.lang import (
    Inferred,
    Matrix,
    Scalar,
    argsort,
    eigh,
    ema,
    eye,
    modifier,
    norm,
    qr,
    rand_like,
    randn,
    randn_like,
    rule,
    solve_triangular,
    svd,
    take_along_dim,
    triu,
)


@rule
def Factors(p: Matrix, g, step, gram: Inferred, root: Inferred, level: Inferred, *, lr=0.01, every=3):
    gram = ema(gram, g @ g.mT, 0.5)
    regular = gram + eye(p.shape[0])
    if (step - 1) % every == 0:
        w, q = eigh(regular)
        root = q * w**-0.5 @ q.mT
    level = 0.5 * gram if step > 2 else 1.0
    u, s, vh = svd(g, 1)
    basis, _ = qr(g)
    ordered = take_along_dim(g, argsort(g), -1)
    solved = solve_triangular(triu(regular), g)
    p = p - lr * (root @ g + u * s @ vh + basis @ (basis.mT @ g) + ordered + solved + level @ g / 4)


@rule
def Draws(p: Matrix, g, m, *, lr=0.01, beta=0.5):
    m = ema(m, g, beta)
    mixed = randn(p.shape[0], p.shape[0]) @ g
    p = p - lr * (m + rand_like(p) + randn_like(p) + rand_like(lr) + mixed / 4)


@modifier
def Measured(p, g, base, length: Scalar, *, share=0.5):
    change = share * base(p, g)
    p = p + change / (1 + length)
    length = norm(change)


MeasuredDraws = Measured(Draws)
