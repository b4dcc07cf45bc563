"""Adam with either kind of weight decay, and its rectified form."""

from optdsl.lang import Tensor, add_decay, debias, decay, ema, maximum, rectification, rule, sqrt


@rule
def AdamW(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
) -> None:
    """Adam with weight decay that bypasses the moving averages.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p * (1 - lr * weight_decay) - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        amsgrad: Divide by the largest `v` so far, at the cost of a third state.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdamW([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.8970, -3.8960])

    Reference:
        Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization", arXiv:1711.05101.
        Follows `torch.optim.AdamW`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    if amsgrad:
        max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq)
    denominator = sqrt(debias(max_exp_avg_sq if amsgrad else exp_avg_sq, beta2, step)) + eps
    p = decay(p, lr, weight_decay) - lr * debias(exp_avg, beta1, step) / denominator


@rule
def RAdam(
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
    decoupled_weight_decay: bool = False,
    rho_threshold: float = 4.0,
) -> None:
    """Adam with a built-in warm-up: plain momentum until the second moment can be trusted.

        m, v = Adam's averages, debiased
        rho_inf = 2 / (1 - beta2) - 1
        rho = rho_inf - 2 * t * beta2^t / (1 - beta2^t)
        r = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        p = p - lr * (r * m / (sqrt(v) + eps) if rho > rho_threshold else m)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Strength of the L2 penalty.
        decoupled_weight_decay: Shrink the weights as AdamW does, in place of the penalty.
        rho_threshold: The `rho` above which steps are adaptive. At least 4.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> RAdam([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.4000, -3.2000])

    Reference:
        Liu et al. 2020, "On the Variance of the Adaptive Learning Rate and Beyond", arXiv:1908.03265.
        Follows the paper and Holocron. `torch.optim.RAdam` switches at 5, and adds `eps` before it debiases `v`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and rho_threshold >= 4
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    if decoupled_weight_decay:
        p = decay(p, lr, weight_decay)
    else:
        g = add_decay(g, p, weight_decay)
    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    update = debias(exp_avg, beta1, step)
    rectifier = rectification(beta2, step, rho_threshold)
    if rectifier > 0:
        update = rectifier * update / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)
    p = p - lr * update
