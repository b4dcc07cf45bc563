"""D-Adaptation: a learning rate from a growing lower bound on the distance to the solution."""

from optdsl.lang import (
    Shared,
    Tensor,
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
def DAdaptAdam(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    s: Tensor,
    d: Shared,
    numerator_weighted: Shared,
    k: Shared,
    *,
    lr: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decouple: bool = False,
    use_bias_correction: bool = False,
    d0: float = 1e-6,
    growth_rate: float = inf,
    layer_scale: float = 1.0,
) -> None:
    """Adam at the rate `lr * d`, where `d` grows while new gradients agree with the earlier ones.

        r = b * r + (1 - b) * lr * d * g . s / (sqrt(v) + eps)        over all parameters; b = sqrt(beta2)
        s = b * s + (1 - b) * lr * d * g
        m, v = Adam's averages of lr * d * g and of g^2
        p = p - m / (sqrt(v) + eps)
        d = max(d, r / ((1 - b) * sum(|s|)))                          readable as param_groups[0]["d"]

    Args:
        lr: Factor on the estimated rate. Leave it at 1, or let a scheduler lower it. At 0 a group is frozen.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Strength of the L2 penalty.
        decouple: Shrink the weights as AdamW does, in place of the penalty.
        use_bias_correction: Debias the averages, as Adam does.
        d0: The first estimate.
        growth_rate: The largest factor by which `d` grows in a step.
        layer_scale: Factor on a group's steps, and on its weight in the estimate.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> optimizer = DAdaptAdam([w])
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     w.square().sum().backward()
        ...     optimizer.step()
        >>> bool(w.norm() < 0.01)
        True

    Reference:
        Defazio and Mishchenko 2023, "Learning-Rate-Free Learning by D-Adaptation", arXiv:2301.07733. Follows
        dadaptation, where a group at `lr=0` still moves by its last momentum and its decay. Groups may differ in `lr`
        here, and sharding needs no `fsdp_in_use`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps > 0 and weight_decay >= 0 and d0 > 0 and growth_rate >= 1 and layer_scale >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    if is_new(d):
        d = d0
    if not decouple:
        g = add_decay(g, p, weight_decay)
    memory = sqrt(beta2)
    rate = d * lr * (sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1)) if use_bias_correction else 1.0)

    progress = total(layer_scale * rate * dot(g, s / (sqrt(exp_avg_sq) + eps)))
    if lr > 0:
        exp_avg = ema(exp_avg, layer_scale * rate * g, beta1)
        exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
        s = ema(s, rate * g, memory)
    length = total((lr > 0) * layer_scale * sum(abs(s)))  # With an `if`, a step at lr = 0 would not create `s`.

    if length != 0:  # Until a gradient arrives there is nothing to estimate from.
        k += 1
        numerator_weighted = ema(numerator_weighted, progress, memory)
        d = maximum(d, minimum(numerator_weighted / ((1 - memory) * length), d * growth_rate))
    p = (decay(p, rate, weight_decay) if decouple else p) - (lr > 0) * exp_avg / (sqrt(exp_avg_sq) + eps)
