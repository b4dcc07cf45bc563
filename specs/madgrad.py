"""Dual averaging: the weights follow from their start and the sum of all gradients."""

from optdsl.lang import Scalar, Tensor, Weights, add_decay, decay, exp, is_new, lerp, log, rule, sqrt


def cube_root(x: Tensor) -> Tensor:
    """On the CPU `exp` and `log` are vectorised, and a power is not."""
    return exp(log(x) * (1 / 3)) if x > 0 else x


@rule
def MADGRAD(
    p: Tensor,
    g: Tensor,
    step: int,
    grad_sum_sq: Tensor,
    s: Tensor,
    x0: Weights,
    is_waiting: Scalar,
    *,
    lr: float = 1e-2,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    eps: float = 1e-6,
    decoupled_decay: bool = False,
) -> None:
    """Adagrad's sums, weighted towards later steps, with a cube root and an average of the iterates.

        w = (lr + eps) * sqrt(t)
        s = s + w * g,  v = v + w * g^2
        z = x0 - s / (cbrt(v) + eps)        x0 is where p started
        p = momentum * p + (1 - momentum) * z

    Args:
        lr: Learning rate. It does not compare with Adam's or SGD's, so tune it anew.
        momentum: Share of the weights that a step keeps. At 0 there is no `x0`.
        weight_decay: Strength of the L2 penalty.
        eps: Added to the denominator and to `lr`.
        decoupled_decay: Shrink the weights before the step, in place of the penalty.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> MADGRAD([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9609, -3.9569])

    Reference:
        Defazio and Jelassi 2021, "Adaptivity without Compromise: A Momentumized, Adaptive, Dual Averaged Gradient
        Method for Stochastic Optimization", arXiv:2101.11075. Follows timm, except that at `lr=0` the sums stand
        still, as in the authors' package.
    """
    assert lr >= 0 and 0 <= momentum < 1 and weight_decay >= 0 and eps > 0

    # Weights may be loaded after a step that only made the state, so the start follows them until the first move.
    if momentum != 0 and (is_new(x0) or (not is_new(is_waiting) and is_waiting != 0)):
        x0, is_waiting = p, lr == 0
    p, g = (decay(p, lr, weight_decay), g) if decoupled_decay else (p, add_decay(g, p, weight_decay))
    offset = s / (cube_root(grad_sum_sq) + eps)
    weight = (lr + eps) * sqrt(step) if lr > 0 else 0.0
    s, grad_sum_sq = s + weight * g, grad_sum_sq + weight * (g * g)
    move = s / (cube_root(grad_sum_sq) + eps)
    p = lerp(p, x0 - move, 1 - momentum) if momentum != 0 else p + (offset - move)
