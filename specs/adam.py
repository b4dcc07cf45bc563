"""Adam and the forms of it that `torch.optim` has."""

from optdsl.lang import Scalar, Tensor, abs, add_decay, debias, decay, ema, is_new, maximum, rectification, rule, sqrt


@rule
def Adam(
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
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
) -> None:
    """The average gradient, divided by its root mean square.

        g = g + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Strength of the L2 penalty.
        amsgrad: Divide by the largest `v` so far, at the cost of a third state.
        decoupled_weight_decay: Shrink the weights as AdamW does, in place of the penalty.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Adam([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980.
        Follows `torch.optim.Adam`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    if decoupled_weight_decay:
        p = decay(p, lr, weight_decay)
    else:
        g = add_decay(g, p, weight_decay)
    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    if amsgrad:
        max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq)
    denominator = sqrt(debias(max_exp_avg_sq if amsgrad else exp_avg_sq, beta2, step)) + eps
    p = p - lr * debias(exp_avg, beta1, step) / denominator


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


@rule
def NAdam(
    p: Tensor,
    g: Tensor,
    step: int,
    mu_product: Scalar,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum_decay: float = 4e-3,
    decoupled_weight_decay: bool = False,
) -> None:
    """Adam with Nesterov's momentum, which warms up from half of `beta1`.

        m, v = Adam's averages
        mu(t) = beta1 * (1 - 0.96^(t * momentum_decay) / 2),  M(t) = mu(1) * ... * mu(t)
        u = mu(t + 1) * m / (1 - M(t + 1)) + (1 - mu(t)) * g / (1 - M(t))
        p = p - lr * u / (sqrt(v / (1 - beta2^t)) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Strength of the L2 penalty.
        momentum_decay: How fast the momentum warms up.
        decoupled_weight_decay: Shrink the weights as AdamW does, in place of the penalty.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> NAdam([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.8944, -3.8944])

    Reference:
        Dozat 2016, "Incorporating Nesterov Momentum into Adam". Follows `torch.optim.NAdam`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and momentum_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    if decoupled_weight_decay:
        p = decay(p, lr, weight_decay)
    else:
        g = add_decay(g, p, weight_decay)
    mu = beta1 * (1 - 0.5 * 0.96 ** (step * momentum_decay))
    mu_next = beta1 * (1 - 0.5 * 0.96 ** ((step + 1) * momentum_decay))
    mu_product = mu if is_new(mu_product) else mu_product * mu
    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    ahead = mu_next / (1 - mu_product * mu_next) * exp_avg + (1 - mu) / (1 - mu_product) * g
    p = p - lr * ahead / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)


@rule
def Adamax(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_inf: Tensor,
    *,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> None:
    """Adam with a decaying maximum of the gradient in place of its root mean square.

        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, |g| + eps)
        p = p - lr * m / (1 - beta1^t) / u

    Args:
        lr: Learning rate.
        betas: Decay rates of the average and of the maximum.
        eps: Added to the gradient's magnitude.
        weight_decay: Strength of the L2 penalty.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Adamax([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980, section 7.
        Follows `torch.optim.Adamax`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    g = add_decay(g, p, weight_decay)
    exp_avg = ema(exp_avg, g, beta1)
    exp_inf = maximum(beta2 * exp_inf, abs(g) + eps)
    p = p - lr * debias(exp_avg, beta1, step) / exp_inf


@rule(positional=["maximize"], sparse_unless=[])
def SparseAdam(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> None:
    """Adam for embedding tables: only the rows that a sparse gradient holds move, and only their averages decay.

        m, v = Adam's averages of g
        p = p - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.

    Example:
        >>> import torch
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> table(torch.tensor([1])).sum().backward()
        >>> SparseAdam(table.parameters(), lr=0.1).step()
        >>> table.weight.detach().T
        tensor([[1.0000, 0.9000, 1.0000]])

    Reference:
        Kingma and Ba 2014, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980.
        Follows `torch.optim.SparseAdam`. A dense gradient is taken too, as one that holds every row.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps > 0 and 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    p = p - lr * sqrt(1 - beta2**step) / (1 - beta1**step) * exp_avg / (sqrt(exp_avg_sq) + eps)
