"""Rules for large batches, which size each parameter's step by norms of the whole parameter."""

from optdsl.lang import (
    Scalar,
    Tensor,
    add_decay,
    debias,
    decay,
    dot,
    ema,
    is_new,
    norm,
    rectification,
    rule,
    sqrt,
    trust_ratio,
)

DEFAULT_SCALE_CLIP = 10.0


def layerwise_rate(p: Tensor, update: Tensor, lr: float, scale_clip: float | tuple[float, float] | None) -> Tensor:
    """The learning rate at which `update` moves `p` by the share `lr` of its clipped norm."""
    return lr * trust_ratio(norm(p), norm(update), DEFAULT_SCALE_CLIP if scale_clip is None else scale_clip)


@rule
def Lars(
    p: Tensor,
    g: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    scale_clip: float | tuple[float, float] | None = None,
    trust_coefficient: float = 1.0,
    scale_before_momentum: bool = False,
) -> None:
    """SGD whose step for each parameter is in proportion to the norm of its weights.

        r = trust_coefficient * |p| / (|g| + weight_decay * |p|)        1 if either side is 0
        d = SGD's momentum of (g + weight_decay * p)
        p = p - lr * r * d

    Args:
        lr: Learning rate.
        momentum: Share of the buffer that a step keeps. At 0 there is no buffer.
        dampening: Share of the gradient that is left out of the buffer.
        weight_decay: Strength of the L2 penalty.
        nesterov: Look one step of momentum ahead. Needs momentum and no dampening.
        scale_clip: Bounds on `|p|` in the numerator: a pair, or a number for the upper one.
        trust_coefficient: Factor on the ratio. The paper trains with 0.001.
        scale_before_momentum: Apply `r` to what enters the buffer, as the paper does.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Lars([w], lr=0.1, momentum=0.9).step()
        >>> w.detach()
        tensor([ 2.7000, -3.6000])

    Reference:
        You et al. 2017, "Large Batch Training of Convolutional Networks", arXiv:1708.03888.
        Follows Holocron, except that Holocron ignores `scale_clip` and overwrites the gradient.
    """
    assert lr >= 0 and momentum >= 0 and weight_decay >= 0 and trust_coefficient > 0
    assert not nesterov or (momentum > 0 and dampening == 0)

    weight_norm = norm(p)
    ratio = trust_ratio(weight_norm, (norm(g) + weight_decay * weight_norm) / trust_coefficient, scale_clip)
    update = ratio * add_decay(g, p, weight_decay) if scale_before_momentum else add_decay(g, p, weight_decay)
    if momentum != 0:
        momentum_buffer = update if is_new(momentum_buffer) else momentum * momentum_buffer + (1 - dampening) * update
        update = update + momentum * momentum_buffer if nesterov else momentum_buffer
    p = p - (lr if scale_before_momentum else lr * ratio) * update


@rule
def Lamb(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    scale_clip: float | tuple[float, float] | None = None,
    bias_correction: bool = False,
) -> None:
    """Adam's direction, at a length in proportion to the norm of each parameter's weights.

        m, v = Adam's averages
        u = m / (sqrt(v) + eps) + weight_decay * p
        p = p - lr * clamp(|p|, *scale_clip) / |u| * u        the ratio is 1 if either side is 0

    Args:
        lr: Learning rate: the share of its norm by which a parameter moves.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Weight decay, added to the direction.
        scale_clip: Bounds on `|p|`: a pair, or a number for the upper one. `None` is (0, 10).
        bias_correction: Debias both averages, as Adam does.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Lamb([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.6464, -3.6464])

    Reference:
        You et al. 2019, "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
        arXiv:1904.00962v3. Follows Holocron.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    m = debias(exp_avg, beta1, step) if bias_correction else exp_avg
    v = debias(exp_avg_sq, beta2, step) if bias_correction else exp_avg_sq
    update = add_decay(m / (sqrt(v) + eps), p, weight_decay)
    p = p - layerwise_rate(p, update, lr, scale_clip) * update


@rule
def RaLars(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    force_adaptive_momentum: bool = False,
    scale_clip: float | tuple[float, float] | None = None,
) -> None:
    """RAdam's direction, at Lamb's length.

        u = RAdam's update + weight_decay * p
        p = p - lr * clamp(|p|, *scale_clip) / |u| * u        the ratio is 1 if either side is 0

    Args:
        lr: Learning rate: the share of its norm by which a parameter moves.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Weight decay, added to the direction.
        force_adaptive_momentum: Take Adam's update in the first steps, where RAdam takes plain momentum.
        scale_clip: Bounds on `|p|`: a pair, or a number for the upper one. `None` is (0, 10).

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> RaLars([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.7000, -3.6000])

    Reference:
        Combines Liu et al. 2020, arXiv:1908.03265, with You et al. 2019, arXiv:1904.00962. Follows Holocron.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    update = debias(exp_avg, beta1, step)
    rectifier = rectification(beta2, step)
    if rectifier > 0 or force_adaptive_momentum:
        update = (rectifier if rectifier > 0 else 1.0) * update / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)
    update = add_decay(update, p, weight_decay)
    p = p - layerwise_rate(p, update, lr, scale_clip) * update


@rule
def NovoGrad(
    p: Tensor,
    g: Tensor,
    moments: Tensor,
    grads_ema: Scalar,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.95, 0.98),
    weight_decay: float = 0.0,
    weight_decouple: bool = False,
    fixed_decay: bool = False,
    grad_averaging: bool = False,
    eps: float = 1e-8,
) -> None:
    """Momentum of a gradient that is normalised by one second moment per parameter.

        v = beta2 * v + (1 - beta2) * |g|^2        v starts as |g|^2
        m = beta1 * m + g / (sqrt(v) + eps) + weight_decay * p
        p = p - lr * m

    Args:
        lr: Learning rate.
        betas: Decay rates of the momentum and of the second moment.
        weight_decay: Weight decay, added to the normalised gradient.
        weight_decouple: Shrink the weights as AdamW does instead.
        fixed_decay: Do not multiply that shrinkage by `lr`.
        grad_averaging: After the first step, weigh what enters the momentum by `1 - beta1`.
        eps: Added to the denominator.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> NovoGrad([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9400, -3.9200])

    Reference:
        Ginsburg et al. 2019, "Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training of Deep
        Networks", arXiv:1905.11286. Follows pytorch-optimizer.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    grads_ema = dot(g, g) if is_new(grads_ema) else ema(grads_ema, dot(g, g), beta2)
    update = g * (1 / (sqrt(grads_ema) + eps))
    if weight_decouple:
        p = decay(p, 1.0 if fixed_decay else lr, weight_decay)
    else:
        update = add_decay(update, p, weight_decay)
    moments = beta1 * moments + (1 - beta1 if grad_averaging and not is_new(moments) else 1.0) * update
    p = p - lr * moments
