"""LAMB and LARS as NVIDIA's and timm's recipes have them: parameters without weight decay get no trust ratio."""

from optdsl.lang import Tensor, add_decay, debias, decay, ema, is_new, minimum, norm, rule, sqrt, trust_ratio


@rule
def NVLamb(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-6,
    weight_decay: float = 1e-2,
    grad_averaging: bool = True,
    trust_clip: bool = False,
    always_adapt: bool = False,
    decoupled_decay: bool = False,
) -> None:
    """Lamb for parameters with weight decay, and Adam for the others.

        m, v = Adam's averages, debiased
        u = m / (sqrt(v) + eps) + weight_decay * p
        r = |p| / |u|        1 if either side is 0, and without weight decay
        p = p - lr * r * u

    Args:
        lr: Learning rate.
        bias_correction: Debias both averages, as Adam does.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Weight decay, added to the direction.
        grad_averaging: Weigh what enters the momentum by `1 - beta1`.
        trust_clip: Hold `r` at 1 or less.
        always_adapt: Apply `r` also without weight decay.
        decoupled_decay: Shrink the weights first, as AdamW does, and leave the decay out of the direction.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> NVLamb([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.6482, -3.6447])

    Reference:
        You et al. 2019, "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
        arXiv:1904.00962. Follows timm's `Lamb`. That clips the gradients by default: pass `max_grad_norm=1.0`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = beta1 * exp_avg + (1 - beta1 if grad_averaging else 1.0) * g
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    m = debias(exp_avg, beta1, step) if bias_correction else exp_avg
    update = m / (sqrt(debias(exp_avg_sq, beta2, step) if bias_correction else exp_avg_sq) + eps)
    p, update = (decay(p, lr, weight_decay), update) if decoupled_decay else (p, add_decay(update, p, weight_decay))
    ratio = trust_ratio(norm(p), norm(update)) if weight_decay != 0 or always_adapt else 1.0
    p = p - lr * (minimum(ratio, 1.0) if trust_clip else ratio) * update


@rule
def LARC(
    p: Tensor,
    g: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float = 1.0,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    trust_coeff: float = 1e-3,
    eps: float = 1e-8,
    trust_clip: bool = True,
    always_adapt: bool = False,
) -> None:
    """SGD whose rate for each parameter with weight decay is the lesser of `lr` and that of LARS.

        r = trust_coeff * |p| / (|g| + weight_decay * |p| + eps)        1 if either norm is 0
        r = min(r / lr, 1)                                              1 without weight decay
        p = p - lr * SGD's momentum of r * (g + weight_decay * p)

    Args:
        lr: Learning rate.
        momentum: Share of the buffer that a step keeps. At 0 there is no buffer.
        dampening: Share of the gradient that is left out of the buffer.
        weight_decay: Strength of the L2 penalty.
        nesterov: Look one step of momentum ahead. Needs momentum and no dampening.
        trust_coeff: The share of its norm by which a parameter may move.
        eps: Added to the denominator.
        trust_clip: Take the lesser of the two rates. If off, their product, which is LARS.
        always_adapt: Apply `r` also without weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> LARC([w], weight_decay=0.1).step()
        >>> w.detach()
        tensor([ 2.9970, -3.9960])

    Reference:
        You et al. 2017, "Large Batch Training of Convolutional Networks", arXiv:1708.03888.
        Follows timm's `Lars`, where `trust_clip` is off by default.
    """
    assert lr >= 0 and momentum >= 0 and weight_decay >= 0 and trust_coeff > 0 and eps >= 0
    assert not nesterov or (momentum > 0 and dampening == 0)

    if weight_decay != 0 or always_adapt:
        weight_norm, grad_norm = norm(p), norm(g)
        ratio = 1.0
        if weight_norm != 0 and grad_norm != 0:
            ratio = trust_coeff * weight_norm / (grad_norm + weight_decay * weight_norm + eps)
        if trust_clip:
            ratio = 1.0 if ratio >= lr else ratio / lr
        g = ratio * add_decay(g, p, weight_decay)
    if momentum != 0:
        momentum_buffer = g if is_new(momentum_buffer) else momentum * momentum_buffer + (1 - dampening) * g
        g = g + momentum * momentum_buffer if nesterov else momentum_buffer
    p = p - lr * g
