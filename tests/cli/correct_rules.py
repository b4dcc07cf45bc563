"""Correct rules that are awkward to check: one starts late, and one magnifies the rounding of bfloat16."""

from optdsl.lang import Matrix, bfloat16, debias, decay, ema, newton_schulz, rms, rule, sign, sqrt


@rule
def Patient(p, g, exp_avg, step, *, lr=0.01, beta=0.9, wait=3):  # noqa: N802
    """Momentum that only looks in its first steps."""
    exp_avg = ema(exp_avg, g, beta)
    if step > wait:
        p = p - lr * exp_avg


@rule
def AdaMuon(p: Matrix, g, m, v, step, *, lr=0.02, weight_decay=0.01, betas=(0.95, 0.999), eps=1e-8, signed=True):  # noqa: N802
    """Muon with a second moment of each element of its update, after Si et al. 2025, arXiv:2507.11005."""
    beta1, beta2 = betas
    assert p.ndim >= 2 and 0 <= beta1 < 1 and 0 <= beta2 < 1
    m = ema(m, g, beta1)
    orthogonal = newton_schulz(bfloat16(sign(m) if signed else m))
    v = ema(v, orthogonal * orthogonal, beta2)
    update = orthogonal / (sqrt(debias(v, beta2, step)) + eps)
    p = decay(p, lr, weight_decay) - lr * 0.2 / (rms(update) + eps) * update
