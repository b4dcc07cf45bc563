"""A clipped Newton step on a diagonal estimate of the curvature."""

from optdsl.lang import Tensor, clamp, decay, ema, rule

EPS = 1e-15


@rule
def SophiaG(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    hessian: Tensor,
    *,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.965, 0.99),
    rho: float = 0.04,
    weight_decay: float = 0.1,
    bs: float = 5120.0,
) -> None:
    """Momentum divided by the Gauss-Newton diagonal, and clipped. Call `update_hessian()` every ten steps or so.

        m = beta1 * m + (1 - beta1) * g
        p = p * (1 - lr * weight_decay) - lr * clamp(m / (rho * bs * h + 1e-15), -1, 1)
        h = beta2 * h + (1 - beta2) * g^2        in update_hessian() only

    Without a curvature it steps by the momentum's sign, so it refuses to go on after 20 steps without that call.

    Args:
        lr: Learning rate: the farthest that a weight moves in a step.
        betas: Decay rates of the momentum and of the curvature.
        rho: Factor on the curvature: the larger, the fewer updates are clipped.
        weight_decay: Decoupled weight decay.
        bs: The number of examples or tokens over which the loss for `update_hessian()` is a mean.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = SophiaG([w], lr=0.1, bs=100)
        >>> optimizer.update_hessian()
        >>> optimizer.step()
        >>> w.detach()
        tensor([ 2.9554, -3.9491])

    Reference:
        Liu et al. 2023, "Sophia: A Scalable Stochastic Second-order Optimizer for Language Model Pre-training",
        arXiv:2305.14342. Follows the authors' code (sophia-opt), where `bs` is an argument of `step()`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and rho >= 0 and weight_decay >= 0 and bs > 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1

    exp_avg = ema(exp_avg, g, beta1)
    p = decay(p, lr, weight_decay) - lr * clamp(exp_avg / (rho * bs * hessian + EPS), -1.0, 1.0)


@SophiaG.method
def update_hessian(p: Tensor, g: Tensor, hessian: Tensor, *, betas: tuple[float, float]) -> None:
    """Average the squared gradients into the curvature. Take them on labels sampled from the model's own output."""
    hessian = ema(hessian, g * g, betas[1])
