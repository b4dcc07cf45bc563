"""Rules that move a weight only where the update agrees with the current gradient."""

from optdsl.lang import Tensor, cautious, debias, decay, ema, rule, sign, sqrt


@rule
def CautiousAdamW(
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
) -> None:
    """AdamW that holds still the weights whose momentum opposes their gradient.

        u = Adam's update
        k = 1 where u * g > 0, else 0
        p = p * (1 - lr * weight_decay) - lr * u * k / max(mean(k), 0.001)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> CautiousAdamW([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.8970, -3.8960])

    Reference:
        Liang et al. 2024, "Cautious Optimizers: Improving Training with One Line of Code", arXiv:2411.16085.
        Follows timm's "cadamw". pytorch-optimizer scales the mask by n / (sum(k) + 1).
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    # Masking the momentum, which has the update's sign, keeps the second moment out of the sweep that counts.
    update = debias(cautious(exp_avg, g), beta1, step) / (sqrt(debias(exp_avg_sq, beta2, step)) + eps)
    p = decay(p, lr, weight_decay) - lr * update


@rule
def CautiousLion(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    *,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
) -> None:
    """Lion that holds still the weights whose direction opposes their gradient.

        u = sign(beta1 * m + (1 - beta1) * g)
        k = 1 where u * g > 0, else 0
        p = p * (1 - lr * weight_decay) - lr * u * k / max(mean(k), 0.001)
        m = beta2 * m + (1 - beta2) * g

    Args:
        lr: Learning rate.
        betas: The momentum's share of the direction, and its decay rate.
        weight_decay: Decoupled weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> CautiousLion([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Liang et al. 2024, "Cautious Optimizers: Improving Training with One Line of Code", arXiv:2411.16085.
        Follows timm's "clion". pytorch-optimizer scales the mask by n / (sum(k) + 1).
    """
    beta1, beta2 = betas
    assert lr >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    p = decay(p, lr, weight_decay) - lr * cautious(sign(ema(exp_avg, g, beta1)), g)
    exp_avg = ema(exp_avg, g, beta2)
