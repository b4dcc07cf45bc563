"""Rules that step by the sign of a momentum."""

from optdsl.lang import Tensor, decay, ema, rule, sign


@rule(positional=["use_triton"])
def Lion(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    *,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
) -> None:
    """The sign of an interpolated momentum: every weight moves by `lr`, with half of Adam's state.

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Args:
        lr: Learning rate, usually 3 to 10 times smaller than AdamW's.
        betas: The momentum's share of the direction, and its decay rate.
        weight_decay: Decoupled weight decay, usually 3 to 10 times larger than AdamW's.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Lion([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms", arXiv:2302.06675.
        Follows the paper, as OLM, Burn and lion-pytorch do.
    """
    beta1, beta2 = betas
    assert lr >= 0 and weight_decay >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    direction = sign(ema(exp_avg, g, beta1))
    p = decay(p, lr, weight_decay) - lr * direction
    exp_avg = ema(exp_avg, g, beta2)
