"""The Adafactor that vision transformers were scaled up with."""

from optdsl.lang import Cols, Matrix, Rows, Tensor, clip_rms, decay, ema, maximum, mean, minimum, rsqrt, rule


def channels(p: Matrix) -> Tensor:
    """The true length of the second axis, which the matrix has joined with those of a convolution's kernel."""
    height = p.shape[2] if p.ndim > 2 else 1
    width = p.shape[3] if p.ndim > 3 else 1
    depth = p.shape[4] if p.ndim > 4 else 1
    return p.shape[1] / (height * width * depth)


@rule
def AdafactorBigVision(
    p: Matrix,
    g: Tensor,
    step: int,
    exp_avg_sq_r: Rows,
    exp_avg_sq_c: Cols,
    exp_avg_sq: Tensor,
    exp_avg: Tensor,
    *,
    lr: float = 1.0,
    min_dim_size_to_factor: int = 16,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    beta2_cap: float = 0.999,
    momentum: float | None = 0.9,
    eps: float | None = None,
    weight_decay: float = 0.0,
    clipping_threshold: float | None = None,
    unscaled_wd: bool = False,
) -> None:
    """Adafactor with momentum and an absolute learning rate, whose second moment's memory has a limit.

        beta2 = min(1 - t^-decay_rate, beta2_cap)
        R, C = averages of the row and column means of g^2 + eps
        v = R * C / mean(R)        for a vector or a narrow matrix, the average of g^2 + eps itself
        m = momentum * m + (1 - momentum) * g / sqrt(v)
        p = p * (1 - lr * weight_decay) - lr * m

    Args:
        lr: Learning rate. The default is timm's, and is meant to be replaced.
        min_dim_size_to_factor: A parameter whose first or second axis is shorter keeps a whole second moment.
        decay_rate: Power with which the newest gradient's share falls.
        decay_offset: Steps before that share starts to fall.
        beta2_cap: The largest decay rate of the second moment.
        momentum: Decay rate of the average update. With `None` there is none.
        eps: Added to the squares of the gradient. `None` is 1e-30.
        weight_decay: Decoupled weight decay.
        clipping_threshold: The root mean square to which an update is clipped. `None` does not clip.
        unscaled_wd: Do not multiply the decay by `lr`.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -4.0], [1.0, 2.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdafactorBigVision([w], lr=0.1).step()
        >>> w.detach()
        tensor([[ 2.9900, -3.9900],
                [ 0.9900,  1.9900]])

    Reference:
        Zhai et al. 2022, "Scaling Vision Transformers", arXiv:2106.04560. Follows timm, which factors over the two
        longest axes. Here a parameter is a matrix with one row per output channel, so the results differ for large
        ones with more than two axes above 1. timm keeps the momentum in bfloat16, which `state_dtype` does here.
    """
    assert lr >= 0 and min_dim_size_to_factor >= 0 and decay_rate >= 0 and decay_offset >= 0 and weight_decay >= 0
    assert 0 <= beta2_cap <= 1 and (momentum is None or 0 <= momentum < 1) and (eps is None or eps > 0)
    assert clipping_threshold is None or clipping_threshold > 0

    beta2 = minimum(1 - maximum(step - decay_offset, 1.0) ** -decay_rate, beta2_cap)
    floor = 1e-30 if eps is None else eps
    if p.ndim >= 2 and minimum(p.shape[0], channels(p)) >= min_dim_size_to_factor:
        exp_avg_sq_r = ema(exp_avg_sq_r, mean(g * g, dim=-1) + floor, beta2)
        exp_avg_sq_c = ema(exp_avg_sq_c, mean(g * g, dim=-2) + floor, beta2)
        update = g * rsqrt(exp_avg_sq_r / mean(exp_avg_sq_r, dim=-2)) * rsqrt(exp_avg_sq_c)
    else:
        exp_avg_sq = ema(exp_avg_sq, g * g + floor, beta2)
        update = g * rsqrt(exp_avg_sq)
    if clipping_threshold is not None:
        update = clip_rms(update, clipping_threshold)
    if momentum is not None:
        exp_avg = ema(exp_avg, update, momentum)
        update = exp_avg
    p = decay(p, 1.0 if unscaled_wd else lr, weight_decay) - lr * update
