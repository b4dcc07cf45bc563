"""The forms of SGD, RMSprop and Adam that timm's recipes for image models use."""

from optdsl.lang import Tensor, add_decay, debias, decay, ema, finfo, is_new, maximum, rms, rule, sqrt


@rule
def SGDW(
    p: Tensor,
    g: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> None:
    """SGD with weight decay that bypasses the momentum.

        b = momentum * b + (1 - dampening) * g        b starts as g
        p = p * (1 - lr * weight_decay) - lr * (g + momentum * b if nesterov else b)

    Args:
        lr: Learning rate.
        momentum: Share of the buffer that a step keeps. At 0 there is no buffer.
        dampening: Share of the gradient that is left out of the buffer.
        weight_decay: Decoupled weight decay.
        nesterov: Look one step of momentum ahead. Needs momentum and no dampening.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> SGDW([w], lr=0.1, momentum=0.9, weight_decay=0.1).step()
        >>> w.detach()
        tensor([ 2.3700, -3.1600])

    Reference:
        Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization", arXiv:1711.05101. Follows timm.
    """
    assert lr >= 0 and momentum >= 0 and weight_decay >= 0
    assert not nesterov or (momentum > 0 and dampening == 0)

    if momentum != 0:
        momentum_buffer = g if is_new(momentum_buffer) else momentum * momentum_buffer + (1 - dampening) * g
        g = g + momentum * momentum_buffer if nesterov else momentum_buffer
    p = decay(p, lr, weight_decay) - lr * g


@rule
def RMSpropTF(
    p: Tensor,
    g: Tensor,
    square_avg: Tensor,
    momentum_buffer: Tensor,
    grad_avg: Tensor,
    *,
    lr: float = 1e-2,
    alpha: float = 0.9,
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    decoupled_decay: bool = False,
    lr_in_momentum: bool = True,
) -> None:
    """RMSprop as TensorFlow 1 has it: the average starts at 1, and `eps` is under the root.

        v = alpha * v + (1 - alpha) * g^2        v starts as 1
        b = momentum * b + lr * g / sqrt(v + eps)
        p = p - b

    Args:
        lr: Learning rate.
        alpha: Decay rate of the averages.
        eps: Added under the root.
        weight_decay: Strength of the L2 penalty.
        momentum: Share of the buffer that a step keeps. At 0 there is no buffer.
        centered: Divide by the standard deviation: subtract the square of the average gradient from `v`.
        decoupled_decay: Shrink the weights as AdamW does, in place of the penalty.
        lr_in_momentum: Apply `lr` to what enters the buffer. If off, to what leaves it, as torch does.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> RMSpropTF([w]).step()
        >>> w.detach()
        tensor([ 2.9717, -3.9704])

    Reference:
        Tieleman and Hinton 2012, "Neural Networks for Machine Learning", lecture 6.5. Follows timm, except that a
        centred variance is at least one rounding of the stored `v`, as in `RMSprop`.
    """
    assert lr >= 0 and 0 <= alpha <= 1 and eps >= 0 and weight_decay >= 0 and momentum >= 0

    if decoupled_decay:
        p = decay(p, lr, weight_decay)
    else:
        g = add_decay(g, p, weight_decay)
    square_avg = ema(1.0 if is_new(square_avg) else square_avg, g * g, alpha)
    variance = square_avg
    if centered:
        grad_avg = ema(grad_avg, g, alpha)
        variance = maximum(square_avg - grad_avg * grad_avg, finfo(square_avg).eps * square_avg)
    update = (lr if lr_in_momentum else 1.0) * g / sqrt(variance + eps)
    if momentum > 0:
        momentum_buffer = momentum * momentum_buffer + update
        update = momentum_buffer
    p = p - (1.0 if lr_in_momentum else lr) * update


@rule
def NAdamW(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    clipping_threshold: float | None = None,
) -> None:
    """AdamW with Nesterov's momentum at a constant rate, where `NAdam` warms it up.

        m, v = Adam's averages
        u = (beta1 * m + (1 - beta1) * g) / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
        p = p * (1 - lr * weight_decay) - lr * u

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        clipping_threshold: Shorten a step by as much as the normalised gradient's root mean square exceeds this.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> NAdamW([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.8070, -3.8060])

    Reference:
        Dahl et al. 2023, "Benchmarking Neural Network Training Algorithms", arXiv:2306.07179. Follows timm.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and (clipping_threshold is None or clipping_threshold > 0)
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    denominator = sqrt(debias(exp_avg_sq, beta2, step)) + eps
    rate = lr if clipping_threshold is None else lr / maximum(rms(g / denominator) / clipping_threshold, 1.0)
    p = decay(p, lr, weight_decay) - rate * debias(ema(exp_avg, g, beta1), beta1, step) / denominator
