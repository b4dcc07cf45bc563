"""Muon with a cheaper iteration for oblong matrices."""

from optdsl.lang import Matrix, Tensor, decay, ema, gram_newton_schulz, maximum, narrow, rule, sqrt


def shape_factor(p: Matrix, adjust_lr_fn: str | None = None) -> Tensor:
    """The factor that lets matrices of different shapes share one learning rate."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * sqrt(maximum(p.shape[0], p.shape[1]))
    return sqrt(maximum(0.0 if adjust_lr_fn == "spectral_unclamped" else 1.0, p.shape[0] / p.shape[1]))


@rule
def GramMuon(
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
    """Muon that iterates on the small Gram matrix: fewer operations on oblong matrices, and more rounding error.

        b = momentum * b + (1 - momentum) * g
        o = gram_newton_schulz(momentum * b + (1 - momentum) * g if nesterov else b)        in 16 bits
        p = p * (1 - lr * weight_decay) - lr * sqrt(max(1, rows / columns)) * o

    In exact arithmetic it is Muon. With sides of 4 to 1 it takes two thirds of Muon's multiplications. Up to 3 to 2
    there is nothing to save, and it takes Muon's own steps. Muon takes this form by itself unless its products are in
    bfloat16, so the two differ only on CPUs that multiply in that type.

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
        >>> w = torch.tensor([[3.0, 0.0, 0.0, 0.0], [0.0, -1.0, 0.0, 0.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> GramMuon([w], lr=0.1).step()
        >>> w.detach().round(decimals=1)
        tensor([[ 2.9000,  0.0000,  0.0000,  0.0000],
                [ 0.0000, -0.9000,  0.0000,  0.0000]])

    Reference:
        Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks". Has the arguments and the state
        of `torch.optim.Muon`. The iteration is pytorch-optimizer's "gram_newton_schulz", which is in float16 there.
    """
    assert p.ndim >= 2
    assert lr >= 0 and weight_decay >= 0 and momentum >= 0 and eps >= 0 and 0 <= ns_steps < 100
    assert adjust_lr_fn in (None, "original", "match_rms_adamw", "spectral_unclamped")

    momentum_buffer = ema(momentum_buffer, g, momentum)
    direction = ema(momentum_buffer, g, momentum) if nesterov else momentum_buffer
    update = gram_newton_schulz(narrow(direction), ns_steps, ns_coefficients, eps)
    p = decay(p, lr, weight_decay) - lr * shape_factor(p, adjust_lr_fn) * update
