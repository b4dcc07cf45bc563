"""Forms of Adam with a richer momentum: a second average, or the change of the gradient."""

from optdsl.lang import Tensor, debias, decay, ema, exp, is_new, lerp, log, maximum, minimum, norm, rule, sign, sqrt


@rule
def Adan(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    exp_avg_diff: Tensor,
    neg_pre_grad: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    no_prox: bool = False,
) -> None:
    """Adam with Nesterov's look-ahead, estimated from the change of the gradient between steps.

        m, d, v = debiased averages of g, of g - g_prev, and of (g + beta2 * (g - g_prev))^2
        p = (p - lr * (m + beta2 * d) / (sqrt(v) + eps)) / (1 + lr * weight_decay)

    Args:
        lr: Learning rate.
        betas: Decay rates of `m`, `d` and `v`.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        no_prox: Shrink the weights before the update, as AdamW does, and not after it.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Adan([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Xie et al. 2022, "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models",
        arXiv:2208.06677. Follows the authors' code. Its `max_grad_norm` is the option that every rule has,
        which `None` turns off, not 0.
    """
    beta1, beta2, beta3 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1

    change = 0.0 if is_new(neg_pre_grad) else g + neg_pre_grad
    neg_pre_grad = -g
    ahead = g + beta2 * change
    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_diff = ema(exp_avg_diff, change, beta2)
    exp_avg_sq = ema(exp_avg_sq, ahead * ahead, beta3)
    momentum = debias(exp_avg, beta1, step) + beta2 * debias(exp_avg_diff, beta2, step)
    update = lr * momentum / (sqrt(debias(exp_avg_sq, beta3, step)) + eps)
    p = decay(p, lr, weight_decay) - update if no_prox else (p - update) * (1 / (1 + lr * weight_decay))


def warm_beta(start: float, end: float, progress: float) -> Tensor:
    """A decay rate whose half-life grows linearly from that of `start` to that of `end`."""
    return exp(1 / lerp(1 / log(start), 1 / log(end), progress)) if progress < 1 else end


@rule
def AdEMAMix(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg_fast: Tensor,
    exp_avg_slow: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 2.0,
    beta3_warmup: int | None = None,
    alpha_warmup: int | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> None:
    """AdamW plus a very slow average of the gradient, which keeps thousands of old steps in play.

        m, v = Adam's averages, debiased
        s = beta3 * s + (1 - beta3) * g
        p = p * (1 - lr * weight_decay) - lr * (m + alpha * s) / (sqrt(v) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of `m`, `v` and `s`. With `beta1` at 0 there is no state for `m`.
        alpha: Weight of the slow average.
        beta3_warmup: Steps over which the slow average's half-life grows from the fast one's.
        alpha_warmup: Steps over which `alpha` grows from 0.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdEMAMix([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Pagliardini et al. 2024, "The AdEMAMix Optimizer: Better, Faster, Older", arXiv:2409.03137.
        Follows the paper, with the arguments of the authors' code. Holocron's `alpha` defaults to 5.
    """
    beta1, beta2, beta3 = betas
    assert lr >= 0 and alpha >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1
    assert (beta3_warmup is None or beta3_warmup > 0) and (alpha_warmup is None or alpha_warmup > 0)

    slow_beta = beta3 if beta3_warmup is None else warm_beta(beta1, beta3, step / beta3_warmup)
    slow_weight = alpha if alpha_warmup is None else alpha * minimum(step / alpha_warmup, 1.0)
    if beta1 != 0:
        exp_avg_fast = ema(exp_avg_fast, g, beta1)
    exp_avg_slow = ema(exp_avg_slow, g, slow_beta)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    momentum = (debias(exp_avg_fast, beta1, step) if beta1 != 0 else g) + slow_weight * exp_avg_slow
    p = decay(p, lr, weight_decay) - lr * momentum / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)


@rule
def MARS(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    last_grad: Tensor,
    *,
    lr: float = 3e-3,
    betas: tuple[float, float] = (0.95, 0.99),
    gamma: float = 0.025,
    mars_type: str = "adamw",
    optimize_1d: bool = False,
    lr_1d_factor: float = 1.0,
    betas_1d: tuple[float, float] = (0.9, 0.95),
    weight_decay: float = 0.0,
    weight_decay_1d: float = 0.1,
    eps: float = 1e-8,
) -> None:
    """AdamW or Lion on a gradient whose variance is reduced with the gradient of the step before.

        c = g + gamma * beta1 / (1 - beta1) * (g - g_prev)
        c = c / max(1, |c|)
        p = AdamW's step on c        for "lion", the update is the sign of the average of c

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of `c` and of its square.
        gamma: Strength of the correction.
        mars_type: "adamw" or "lion".
        optimize_1d: Correct vectors too. If off, they take plain AdamW steps with the three arguments below.
        lr_1d_factor: Factor on `lr` for vectors.
        betas_1d: `betas` for vectors.
        weight_decay: Decoupled weight decay.
        weight_decay_1d: `weight_decay` for vectors.
        eps: Added to the denominator.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -4.0], [1.0, 2.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> MARS([w], lr=0.1).step()
        >>> w.detach()
        tensor([[ 2.9000, -3.9000],
                [ 0.9000,  1.9000]])

    Reference:
        Yuan et al. 2024, "MARS: Unleashing the Power of Variance Reduction for Training Large Models",
        arXiv:2411.10438, in the approximate form, with one gradient a step. Follows pytorch-optimizer, but takes
        the rate for vectors as a factor, as timm does, and has no "shampoo" type.
    """
    assert lr >= 0 and gamma >= 0 and lr_1d_factor >= 0 and weight_decay >= 0 and weight_decay_1d >= 0 and eps >= 0
    assert 0 <= betas[0] < 1 and 0 <= betas[1] < 1 and 0 <= betas_1d[0] < 1 and 0 <= betas_1d[1] < 1
    assert mars_type in ("adamw", "lion")

    corrects = optimize_1d or p.ndim >= 2
    if corrects:
        beta1, beta2 = betas
        corrected = g + gamma * beta1 / (1 - beta1) * (g - last_grad)
        last_grad = g
        g = corrected * (1 / maximum(norm(corrected), 1.0))
    else:
        beta1, beta2 = betas_1d
        lr, weight_decay = lr * lr_1d_factor, weight_decay_1d
    exp_avg = ema(exp_avg, g, beta1)
    if corrects and mars_type == "lion":
        update = sign(exp_avg)
    else:
        exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
        update = debias(exp_avg, beta1, step) / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)
    p = decay(p, lr, weight_decay) - lr * update
