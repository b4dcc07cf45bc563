"""Rules for weight matrices that step along an orthogonalised momentum."""

from optdsl.lang import Matrix, Rows, Tensor, decay, ema, maximum, mean, narrow, newton_schulz, norm, rule, sqrt


def shape_factor(p: Matrix, adjust_lr_fn: str | None = None) -> Tensor:
    """The factor that lets matrices of different shapes share one learning rate."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * sqrt(maximum(p.shape[0], p.shape[1]))
    return sqrt(maximum(0.0 if adjust_lr_fn == "spectral_unclamped" else 1.0, p.shape[0] / p.shape[1]))


@rule
def Muon(
    p: Matrix,
    g: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float = 1e-3,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> None:
    """Momentum with all its singular values set near 1. For hidden layers: give the other parameters to AdamW.

        b = momentum * b + (1 - momentum) * g
        o = newton_schulz(momentum * b + (1 - momentum) * g if nesterov else b)        in 16 bits
        p = p * (1 - lr * weight_decay) - lr * sqrt(max(1, rows / columns)) * o

    Args:
        lr: Learning rate.
        weight_decay: Decoupled weight decay.
        momentum: Decay rate of the average gradient.
        nesterov: Look one step of momentum ahead.
        ns_coefficients: The coefficients of x, x^3 and x^5 in the iteration.
        eps: Floor under the norm by which the momentum is divided first.
        ns_steps: Number of iterations.
        adjust_lr_fn: `None` or "original" for the factor above. "match_rms_adamw" takes
            0.2 * sqrt(max(rows, columns)), so that AdamW's `lr` and `weight_decay` carry over. "spectral_unclamped"
            takes sqrt(rows / columns), which is below 1 for a wide matrix.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, 0.0], [0.0, -1.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Muon([w], lr=0.1).step()
        >>> w.detach().round(decimals=1)
        tensor([[ 2.9000,  0.0000],
                [ 0.0000, -0.9000]])

    Reference:
        Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks". Follows `torch.optim.Muon`,
        and also takes a convolution's filters, as a matrix with one row per output channel.
    """
    assert p.ndim >= 2
    assert lr >= 0 and weight_decay >= 0 and momentum >= 0 and eps >= 0 and 0 <= ns_steps < 100
    assert adjust_lr_fn in (None, "original", "match_rms_adamw", "spectral_unclamped")

    momentum_buffer = ema(momentum_buffer, g, momentum)
    direction = ema(momentum_buffer, g, momentum) if nesterov else momentum_buffer
    update = newton_schulz(narrow(direction), ns_steps, ns_coefficients, eps)
    p = decay(p, lr, weight_decay) - lr * shape_factor(p, adjust_lr_fn) * update


@rule
def NorMuon(
    p: Matrix,
    g: Tensor,
    momentum_buffer: Tensor,
    second_momentum_buffer: Rows,
    *,
    lr: float = 0.02,
    weight_decay: float = 0.0,
    momentum: float = 0.95,
    beta2: float = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    eps: float = 1e-10,
) -> None:
    """Muon with an adaptive rate for each row, so that all neurons move alike.

        o = Muon's orthogonalised momentum
        v = beta2 * v + (1 - beta2) * (row means of o^2)
        u = o / (sqrt(v) + eps)
        p = p * (1 - lr * weight_decay) - lr * sqrt(max(1, rows / columns)) * |o| / (|u| + eps) * u

    Args:
        lr: Learning rate.
        weight_decay: Decoupled weight decay.
        momentum: Decay rate of the average gradient.
        beta2: Decay rate of the rows' second moment.
        nesterov: Look one step of momentum ahead.
        ns_steps: Number of Newton-Schulz iterations.
        eps: Added to both denominators.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, 0.0], [0.0, -1.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> NorMuon([w], lr=0.1).step()
        >>> w.detach().round(decimals=1)
        tensor([[ 2.9000,  0.0000],
                [ 0.0000, -0.9000]])

    Reference:
        Li et al. 2025, "NorMuon: Making Muon more efficient and scalable", arXiv:2510.05491. Follows the authors'
        code, which keeps Muon's norm where the paper matches AdamW's. A convolution has one row per output channel.
    """
    assert p.ndim >= 2
    assert lr >= 0 and weight_decay >= 0 and eps >= 0
    assert 0 <= momentum < 1 and 0 <= beta2 < 1 and 0 <= ns_steps < 100

    momentum_buffer = ema(momentum_buffer, g, momentum)
    orthogonal = newton_schulz(narrow(ema(momentum_buffer, g, momentum) if nesterov else momentum_buffer), ns_steps)
    second_momentum_buffer = ema(second_momentum_buffer, mean(orthogonal * orthogonal, dim=-1), beta2)
    update = orthogonal * (1 / (sqrt(second_momentum_buffer) + eps))
    p = decay(p, lr, weight_decay) - lr * shape_factor(p) * norm(orthogonal) / (norm(update) + eps) * update
