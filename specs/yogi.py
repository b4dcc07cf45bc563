"""Adam with a second moment that changes by addition."""

from optdsl.lang import Tensor, abs, add_decay, debias, decay, ema, is_new, rule, sign, sqrt


@rule
def Yogi(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-2,
    betas: tuple[float, float] = (0.9, 0.999),
    initial_accumulator: float = 1e-6,
    weight_decay: float = 0.0,
    weight_decouple: bool = True,
    fixed_decay: bool = False,
    eps: float = 1e-3,
) -> None:
    """Adam whose second moment falls only as fast as it can rise, so that small gradients do not inflate the rate.

        m = beta1 * m + (1 - beta1) * g
        v = v + (1 - beta2) * sign(g^2 - v) * g^2
        p = p * (1 - lr * weight_decay) - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rate of the average gradient, and the slowness of the second moment.
        initial_accumulator: The value at which both moments start.
        weight_decay: Weight decay.
        weight_decouple: Shrink the weights as AdamW does. If off, the decay is an L2 penalty.
        fixed_decay: Do not multiply that shrinkage by `lr`.
        eps: Added to the denominator.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Yogi([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Zaheer et al. 2018, "Adaptive Methods for Nonconvex Optimization". Follows pytorch-optimizer.
    """
    beta1, beta2 = betas
    assert lr >= 0 and initial_accumulator >= 0 and weight_decay >= 0 and eps >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    decay_rate = 1.0 if fixed_decay else lr
    p, g = (decay(p, decay_rate, weight_decay), g) if weight_decouple else (p, add_decay(g, p, weight_decay))
    if is_new(exp_avg_sq):
        exp_avg, exp_avg_sq = initial_accumulator, initial_accumulator
    exp_avg = ema(exp_avg, g, beta1)
    # The sum is never negative. `abs` proves that to the compiler, which then spends no bit of a code on the sign.
    exp_avg_sq = abs(exp_avg_sq + (1 - beta2) * sign(g * g - exp_avg_sq) * (g * g))
    p = p - lr * debias(exp_avg, beta1, step) / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)
