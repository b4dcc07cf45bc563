"""Sampling in place of optimising."""

from optdsl.lang import Tensor, add_decay, randn_like, rule, sqrt


@rule
def SGLD(p: Tensor, g: Tensor, *, lr: float = 1e-3, weight_decay: float = 0.0, temperature: float = 1.0) -> None:
    """SGD with just so much noise that the weights become samples of `exp(-loss / temperature)`, as `lr` goes to 0.

        p = p - lr * (g + weight_decay * p) + sqrt(2 * lr * temperature) * noise

    Args:
        lr: Step size. It is half of the paper's epsilon.
        weight_decay: The precision of a Gaussian prior.
        temperature: 1 for a loss that is summed over the data, and 1 / n for its mean over n examples.

    Example:
        >>> import torch
        >>> w = torch.zeros(100_000, requires_grad=True)
        >>> w.square().sum().backward()
        >>> SGLD([w], lr=0.5).step()
        >>> w.detach().std().round(decimals=1)
        tensor(1.)

    Reference:
        Welling and Teh 2011, "Bayesian Learning via Stochastic Gradient Langevin Dynamics".
    """
    assert lr >= 0 and weight_decay >= 0 and temperature >= 0

    p = p - lr * add_decay(g, p, weight_decay) + sqrt(2 * lr * temperature) * randn_like(p)
