"""A rule that finds its own learning rate."""

from optdsl.lang import (
    Shared,
    Tensor,
    Weights,
    abs,
    add_decay,
    decay,
    dot,
    ema,
    inf,
    is_new,
    maximum,
    minimum,
    rule,
    sqrt,
    sum,
    total,
)


@rule
def Prodigy(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    s: Tensor,
    p0: Weights,
    d: Shared,
    d_max: Shared,
    d_numerator: Shared,
    k: Shared,
    *,
    lr: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    beta3: float | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: float = 1e-6,
    d_coef: float = 1.0,
    growth_rate: float = inf,
) -> None:
    """AdamW at the rate `lr * d`, where `d` is a growing estimate of the distance from the start to the solution.

        m, v = Adam's averages of d * g
        r = beta3 * r + lr * d^2 * g . (p0 - p)        over all parameters; p0 is where they started
        s = beta3 * s + lr * d^2 * g
        p = p * (1 - lr * d * weight_decay) - lr * d * m / (sqrt(v) + d * eps)
        d = max(d, d_coef * r / sum(|s|))              readable as param_groups[0]["d"]

    Args:
        lr: Factor on the estimated rate. Leave it at 1, or let a scheduler lower it. At 0 a group is frozen.
        betas: Decay rates of the averages of the gradient and of its square.
        beta3: Decay rate of the estimate's sums. `None` is the root of `betas[1]`.
        eps: Added to the denominator, times `d`.
        weight_decay: Weight decay.
        decouple: Shrink the weights as AdamW does. If off, the decay is an L2 penalty.
        use_bias_correction: Debias the averages, as Adam does.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate the estimate.
        d0: The first estimate.
        d_coef: Factor on the estimate: the argument to tune.
        growth_rate: The largest factor by which `d` grows in a step.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> optimizer = Prodigy([w])
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     w.square().sum().backward()
        ...     optimizer.step()
        >>> bool(w.norm() < 0.01)
        True

    Reference:
        Mishchenko and Defazio 2023, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", arXiv:2306.06101.
        Follows prodigyopt, without `slice_p`. Groups may differ in `lr`, and sharding needs no `fsdp_in_use`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps > 0 and weight_decay >= 0 and d0 > 0 and d_coef > 0 and growth_rate >= 1
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1 and (beta3 is None or 0 <= beta3 <= 1)

    if is_new(d):
        d, d_max = d0, d0
    if is_new(p0) or k == 0:  # Weights may be loaded after a step that only made the state.
        p0 = p
    if not decouple:
        g = add_decay(g, p, weight_decay)
    memory = sqrt(beta2) if beta3 is None else beta3
    rate = d * lr * (sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1)) if use_bias_correction else 1.0)

    # Both sums are kept divided by d0, which holds them well inside the range of float32.
    if lr > 0:
        if beta1 > 0:
            exp_avg = ema(exp_avg, d * g, beta1)
        exp_avg_sq = ema(exp_avg_sq, (d * g) * (d * g), beta2)
        s = memory * s + d / d0 * (d if safeguard_warmup else rate) * g
    progress = total(d / d0 * rate * dot(g, p0 - p))
    d_denom = total((lr > 0) * sum(abs(s)))  # With an `if`, a step at lr = 0 would not create `s`.

    if d_denom != 0:  # Until a gradient arrives there is nothing to estimate from.
        k += 1
        d_numerator = memory * d_numerator + progress
        estimate = d_coef * d_numerator / d_denom
        d_max = maximum(d_max, estimate)
        d = minimum(d_max, (maximum(d, estimate) if d == d0 else d) * growth_rate)
        update = (exp_avg if beta1 > 0 else d * g) / (sqrt(exp_avg_sq) + d * eps)
        p = (decay(p, rate, weight_decay) if decouple else p) - rate * update
