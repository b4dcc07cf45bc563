"""Forms of Adam that change how the gradient is normalised, to bound the update or to converge for any beta2."""

from optdsl.lang import Scalar, Tensor, add_decay, atan2, clamp, debias, decay, ema, maximum, mean, rule, sqrt


@rule
def ADOPT(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.9999),
    eps: float = 1e-6,
    clip_exp: float | None = 0.25,
    weight_decay: float = 0.0,
    decouple: bool = False,
) -> None:
    """Adam that normalises the gradient by the earlier ones alone, and only then averages it.

        u = clamp(g / max(sqrt(v), eps), -c, c),  c = (t - 1)^clip_exp
        m = beta1 * m + (1 - beta1) * u
        p = p - lr * m
        v = beta2 * v + (1 - beta2) * g^2        the first step only sets v = g^2

    Args:
        lr: Learning rate.
        betas: Decay rates of the momentum and of the second moment.
        eps: Floor under the denominator.
        clip_exp: Power of the step count that bounds the normalised gradient. `None` does not clip.
        weight_decay: Strength of the L2 penalty.
        decouple: Shrink the weights as AdamW does, in place of the penalty.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = ADOPT([w], lr=0.1)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> w.detach()
        tensor([ 2.9900, -3.9900])

    Reference:
        Taniguchi et al. 2024, "ADOPT: Modified Adam Can Converge with Any beta2 with the Optimal Rate",
        arXiv:2411.02853. Follows torch-adopt, with timm's number `clip_exp` in place of the function `clip_lambda`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    if not decouple:
        g = add_decay(g, p, weight_decay)
    if step > 1:
        normalised = g / maximum(sqrt(exp_avg_sq), eps)
        if clip_exp is not None:
            bound = (step - 1) ** clip_exp
            normalised = clamp(normalised, -bound, bound)
        exp_avg = ema(exp_avg, normalised, beta1)
        p = (decay(p, lr, weight_decay) if decouple else p) - lr * exp_avg
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2 if step > 1 else 0.0)


@rule
def LaProp(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    exp_avg_lr_1: Scalar,
    exp_avg_lr_2: Scalar,
    *,
    lr: float = 4e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-15,
    weight_decay: float = 0.0,
) -> None:
    """Adam in the other order: normalise the gradient, then average it.

        v = beta2 * v + (1 - beta2) * g^2
        m = beta1 * m + (1 - beta1) * lr * g / (sqrt(v / (1 - beta2^t)) + eps)
        c = beta1 * c + (1 - beta1) * lr
        p = (p - lr / c * m) * (1 - lr * weight_decay)

    Args:
        lr: Learning rate.
        betas: Decay rates of the momentum and of the second moment.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> LaProp([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Ziyin et al. 2020, "LaProp: Separating Momentum and Adaptivity in Adam", arXiv:2002.04839. Follows timm.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg_lr_1 = ema(exp_avg_lr_1, lr, beta1)
    exp_avg_lr_2 = ema(exp_avg_lr_2, 1.0, beta2)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    exp_avg = ema(exp_avg, lr * g / (sqrt(exp_avg_sq * (1 / exp_avg_lr_2)) + eps), beta1)
    p = decay(p - (lr / exp_avg_lr_1 if exp_avg_lr_1 != 0 else 0.0) * exp_avg, lr, weight_decay)


def debiased_beta(beta: float, step: int) -> float:
    """The decay rate with which a moving average needs no debiasing."""
    return (beta - beta**step) / (1 - beta**step)


@rule
def StableAdamW(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 1e-2,
    eps: float = 1e-6,
    decouple_lr: bool = False,
    max_lr: float | None = None,
) -> None:
    """AdamW that lowers a parameter's rate while its second moment lags behind the gradient, against loss spikes.

        m, v = Adam's averages, stored debiased
        r = lr / max(1, sqrt(mean(g^2 / max(v, eps^2))))
        p = p * (1 - r * weight_decay) - r * m / (sqrt(v) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        weight_decay: Decoupled weight decay.
        eps: Added to the denominator.
        decouple_lr: Divide the decay by `max_lr`, so that it follows the schedule but not the size of `lr`.
        max_lr: The peak of the schedule. `decouple_lr` needs it.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> StableAdamW([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.8970, -3.8960])

    Reference:
        Wortsman et al. 2023, "Stable and low-precision training for large-scale vision-language models",
        arXiv:2304.13013. Follows torch-optimi, where `lr` has no default.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1
    assert not decouple_lr or (max_lr is not None and max_lr > 0)

    exp_avg = ema(exp_avg, g, debiased_beta(beta1, step))
    exp_avg_sq = ema(exp_avg_sq, g * g, debiased_beta(beta2, step))
    rate = lr / maximum(1.0, sqrt(mean(g * g / maximum(exp_avg_sq, eps * eps))))
    p = decay(p, rate / max_lr if decouple_lr else rate, weight_decay) - rate * exp_avg / (sqrt(exp_avg_sq) + eps)


@rule
def AdamAtan2(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    a: float = 1.27,
    b: float = 1.0,
) -> None:
    """AdamW with an arctangent in place of the division: bounded, free of `eps`, and the same at any gradient scale.

        m, v = Adam's averages, debiased
        p = p * (1 - lr * weight_decay) - lr * a * atan2(m, b * sqrt(v))

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        weight_decay: Decoupled weight decay.
        a: Factor on the update. The default, about 4 / pi, gives Adam's step where `m` equals `sqrt(v)`.
        b: Factor on the denominator.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdamAtan2([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9003, -3.9003])

    Reference:
        Everett et al. 2024, "Scaling Exponents Across Parameterizations and Optimizers", arXiv:2407.05872.
        Follows adam-atan2-pytorch, without the regularisers and masks that it adds to the paper's rule.
    """
    beta1, beta2 = betas
    assert lr >= 0 and weight_decay >= 0 and a > 0 and b > 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    update = atan2(debias(exp_avg, beta1, step), b * sqrt(debias(exp_avg_sq, beta2, step)))
    p = decay(p, lr, weight_decay) - lr * a * update
