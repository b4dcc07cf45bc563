"""Muon with a second moment for each element of its update."""

from optdsl.lang import Matrix, Tensor, decay, ema, narrow, newton_schulz, norm, rule, sign, sqrt


@rule
def AdaMuon(
    p: Matrix,
    g: Tensor,
    momentum_buffer: Tensor,
    v_buffer: Tensor,
    *,
    lr: float = 0.02,
    weight_decay: float = 0.01,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    eps: float = 1e-8,
) -> None:
    """Muon on the momentum's signs, with an adaptive rate for each element and steps of the size of AdamW's.

        b = momentum * b + (1 - momentum) * g
        o = newton_schulz(sign(momentum * b + (1 - momentum) * g if nesterov else b))        in 16 bits
        v = momentum * v + (1 - momentum) * o^2
        u = o / (sqrt(v) + eps)
        p = p * (1 - lr * weight_decay) - lr * 0.2 * sqrt(rows * columns) / (|u| + eps) * u

    Args:
        lr: Learning rate.
        weight_decay: Decoupled weight decay.
        momentum: Decay rate of the average gradient and of the second moment.
        nesterov: Look one step of momentum ahead.
        ns_steps: Number of Newton-Schulz iterations.
        eps: Added to both denominators.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, 2.0], [2.0, -1.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdaMuon([w], lr=0.5, weight_decay=0.0).step()
        >>> w.detach()
        tensor([[ 2.9000,  1.9000],
                [ 1.9000, -0.9000]])

    Reference:
        Si et al. 2025, arXiv:2507.11005. Follows the code of the authors' GPT-2 runs, in Chongjie-Si/AdaMuon.
        pytorch-optimizer's class takes no signs and does not look ahead. A convolution has one row per output channel.
    """
    assert p.ndim >= 2
    assert lr >= 0 and weight_decay >= 0 and eps >= 0 and 0 <= momentum < 1 and 0 <= ns_steps < 100

    momentum_buffer = ema(momentum_buffer, g, momentum)
    direction = ema(momentum_buffer, g, momentum) if nesterov else momentum_buffer
    orthogonal = newton_schulz(narrow(sign(direction)), ns_steps)
    v_buffer = ema(v_buffer, orthogonal * orthogonal, momentum)
    update = orthogonal / (sqrt(v_buffer) + eps)
    p = decay(p, lr, weight_decay) - lr * 0.2 * sqrt(p.numel()) / (norm(update) + eps) * update
