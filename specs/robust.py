"""Forms of Adam and SGD that treat noisy gradients or scale-invariant weights with more care."""

from optdsl.lang import (
    Matrix,
    Scalar,
    Tensor,
    abs,
    add_decay,
    amax,
    debias,
    decay,
    dot,
    ema,
    is_new,
    lerp,
    maximum,
    norm,
    rectification,
    rule,
    sqrt,
    sum,
)


@rule
def AdaBelief(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_var: Tensor,
    max_exp_avg_var: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-16,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    weight_decouple: bool = True,
    fixed_decay: bool = False,
    rectify: bool = True,
    degenerated_to_sgd: bool = True,
) -> None:
    """Adam that divides by the gradient's spread around its average, so it strides where gradients agree.

        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * (g - m)^2 + eps
        p = p * (1 - lr * weight_decay) - lr * m / (1 - beta1^t) / (sqrt(s / (1 - beta2^t)) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of the average gradient and of its variance.
        eps: Added to the variance at every step, and to the denominator.
        weight_decay: Weight decay.
        amsgrad: Divide by the largest `s` so far. It has no effect unless `rectify` is off.
        weight_decouple: Shrink the weights as AdamW does. If off, the decay is an L2 penalty.
        fixed_decay: Do not multiply that shrinkage by `lr`.
        rectify: Warm up as `torch.optim.RAdam` does.
        degenerated_to_sgd: Step by plain momentum until rectified steps begin. If off, wait.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdaBelief([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.4000, -3.2000])

    Reference:
        Zhuang et al. 2020, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients",
        arXiv:2010.07468. Follows adabelief-pytorch 0.2, whose defaults are not Holocron's.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    if weight_decouple:
        p = decay(p, 1.0 if fixed_decay else lr, weight_decay)
    else:
        g = add_decay(g, p, weight_decay)
    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_var = ema(exp_avg_var, (g - exp_avg) * (g - exp_avg), beta2) + eps
    if amsgrad:
        max_exp_avg_var = maximum(max_exp_avg_var, exp_avg_var)
    update = debias(exp_avg, beta1, step)
    rectifier = rectification(beta2, step, threshold=5.0)
    if not rectify:
        p = p - lr * update / (sqrt(debias(max_exp_avg_var if amsgrad else exp_avg_var, beta2, step)) + eps)
    elif rectifier > 0:
        p = p - lr * rectifier * sqrt(1 - beta2**step) * update / (sqrt(exp_avg_var) + eps)
    elif degenerated_to_sgd:
        p = p - lr * update


@rule
def TAdam(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor,
    W_t: Scalar,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    dof: float | None = None,
) -> None:
    """Adam whose momentum is the mean of a Student's t distribution, so that outliers count for little.

        w = (dof + n) / (dof + sum((g - m)^2 / (v + eps)))        n is the number of elements
        m = m + w / (W + w) * (g - m)                             W starts as beta1 / (1 - beta1)
        W = (2 * beta1 - 1) / beta1 * W + w
        v and p as in Adam

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to both denominators.
        weight_decay: Strength of the L2 penalty.
        amsgrad: Divide by the largest `v` so far, at the cost of a third state.
        dof: Degrees of freedom: the fewer, the more robust. `None` is the parameter's number of elements.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = TAdam([w], lr=0.1)
        >>> for _ in range(3):  # With no history, the first gradients count as outliers.
        ...     optimizer.step()
        >>> w.detach()
        tensor([ 2.9996, -3.9996])

    Reference:
        Ilboudo et al. 2020, "TAdam: A Robust Stochastic Gradient Optimizer", arXiv:2003.00179. Follows Holocron.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and (dof is None or dof > 0)
    assert 0 < beta1 < 1 and 0 <= beta2 < 1

    g = add_decay(g, p, weight_decay)
    freedom = maximum(p.numel(), 1.0) if dof is None else dof
    weight = (freedom + p.numel()) / (freedom + sum((g - exp_avg) * (g - exp_avg) / (exp_avg_sq + eps)))
    past_weight = beta1 / (1 - beta1) if is_new(W_t) else W_t
    exp_avg = lerp(exp_avg, g, weight / (past_weight + weight))
    W_t = (2 * beta1 - 1) / beta1 * past_weight + weight
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    if amsgrad:
        max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq)
    denominator = sqrt(debias(max_exp_avg_sq if amsgrad else exp_avg_sq, beta2, step)) + eps
    p = p - lr * debias(exp_avg, beta1, step) / denominator


def cosine(product: Tensor, norm_a: Tensor, norm_b: Tensor, eps: float) -> Tensor:
    """The magnitude of the cosine between two vectors, from their dot product and their norms."""
    return abs(product) / (maximum(norm_a, eps) * maximum(norm_b, eps))


def project(update: Tensor, p: Matrix, g: Tensor, delta: float, eps: float) -> tuple[Tensor, Tensor]:
    """The update less its part along scale-invariant weights, and whether the weights are such."""
    # The whole parameter's sums come from the rows', so that a sweep has four reductions and not eight.
    p_norms, g_norms = norm(p, dim=-1), norm(g, dim=-1)
    g_along, update_along = dot(p, g, dim=-1), dot(p, update, dim=-1)
    by_row = amax(cosine(g_along, p_norms, g_norms, eps)) < delta / sqrt(p.shape[1])
    as_whole = cosine(sum(g_along), norm(p_norms), norm(g_norms), eps) < delta / sqrt(p.numel())
    if by_row:
        radial = update_along / (p_norms + eps) ** 2
    elif as_whole:
        radial = sum(update_along) / (norm(p_norms) + eps) ** 2
    else:
        radial = 0.0
    return update - radial * p, by_row or as_whole


@rule
def AdamP(
    p: Matrix,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    delta: float = 0.1,
    wd_ratio: float = 0.1,
    nesterov: bool = False,
) -> None:
    """AdamW that does not grow weights whose scale has no effect, such as those before a normalisation.

        u = Adam's update
        if |cos(p, g)| < delta / sqrt(n) in every row, or else over the whole matrix:        n is that length
            u = u - (p . u) / |p|^2 * p, likewise by row or as a whole
            weight_decay = weight_decay * wd_ratio
        p = p * (1 - lr * weight_decay) - lr * u

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominators.
        weight_decay: Decoupled weight decay.
        delta: How nearly orthogonal to their gradient weights must be to count as scale-invariant.
        wd_ratio: Factor on the decay of such weights.
        nesterov: Look one step of momentum ahead.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -4.0], [1.0, 2.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdamP([w], lr=0.1).step()
        >>> w.detach()
        tensor([[ 2.9000, -3.9000],
                [ 0.9000,  1.9000]])

    Reference:
        Heo et al. 2021, "AdamP: Slowing Down the Slowdown for Momentum Optimizers on Scale-invariant Weights",
        arXiv:2006.08217. Follows the authors' package, adamp.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and delta >= 0 and wd_ratio >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    update = (ema(exp_avg, g, beta1) if nesterov else exp_avg) / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)
    invariant = False
    if p.ndim >= 2:
        update, invariant = project(update, p, g, delta, eps)
    p = decay(p, lr, weight_decay * wd_ratio if invariant else weight_decay) - lr * debias(update, beta1, step)


@rule
def SGDP(
    p: Matrix,
    g: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    eps: float = 1e-8,
    delta: float = 0.1,
    wd_ratio: float = 0.1,
) -> None:
    """SGD with momentum that does not grow weights whose scale has no effect.

        b = momentum * b + (1 - dampening) * g
        u = g + momentum * b if nesterov else b, projected as in AdamP, which also lowers the decay
        p = p * (1 - lr * weight_decay / (1 - momentum)) - lr * u

    Args:
        lr: Learning rate.
        momentum: Share of the buffer that a step keeps.
        dampening: Share of the gradient that is left out of the buffer.
        weight_decay: Decoupled weight decay, as strong as an L2 penalty that went through the momentum.
        nesterov: Look one step of momentum ahead.
        eps: Added to the projection's denominators.
        delta: How nearly orthogonal to their gradient weights must be to count as scale-invariant.
        wd_ratio: Factor on the decay of such weights.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -4.0], [1.0, 2.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> SGDP([w], lr=0.1, momentum=0.9).step()
        >>> w.detach()
        tensor([[ 2.4000, -3.2000],
                [ 0.8000,  1.6000]])

    Reference:
        Heo et al. 2021, "AdamP: Slowing Down the Slowdown for Momentum Optimizers on Scale-invariant Weights",
        arXiv:2006.08217. Follows timm, where `lr` has no default. So does the authors' package with `nesterov`;
        without, it also projects its buffer.
    """
    assert lr >= 0 and 0 <= momentum < 1 and weight_decay >= 0 and eps >= 0 and delta >= 0 and wd_ratio >= 0

    momentum_buffer = momentum * momentum_buffer + (1 - dampening) * g
    update = g + momentum * momentum_buffer if nesterov else momentum_buffer
    invariant = False
    if p.ndim >= 2:
        update, invariant = project(update, p, g, delta, eps)
    p = decay(p, lr / (1 - momentum), weight_decay * wd_ratio if invariant else weight_decay) - lr * update
