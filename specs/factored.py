"""Rules that keep a matrix's second moment as one number per row and one per column."""

from optdsl.lang import Cols, Rows, Tensor, clip_rms, decay, ema, finfo, lerp, maximum, mean, minimum, rms, rsqrt, rule


def factored_rsqrt(rows: Rows, cols: Cols, floor: float = 0.0) -> Tensor:
    """1 / sqrt of the rank-one matrix with these row and column means, at one multiplication per element."""
    return rsqrt(rows / maximum(mean(rows, dim=-2), floor)) * rsqrt(cols)


@rule
def Adafactor(
    p: Tensor,
    g: Tensor,
    step: int,
    row_var: Rows,
    col_var: Cols,
    variance: Tensor,
    *,
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps: tuple[float | None, float] = (None, 1e-3),
    d: float = 1.0,
    weight_decay: float = 0.0,
) -> None:
    """RMSprop with a factored second moment, clipped updates and steps in proportion to the weights.

        R, C = averages of the row and column means of g^2, in which step t has the share t^beta2_decay
        v = R * C / max(mean(R), eps1)        for a vector, the average of g^2 itself
        u = g / max(sqrt(v), eps1)
        p = p * (1 - lr * weight_decay) - max(eps2, rms(p)) * min(lr, 1 / sqrt(t)) * u / max(1, rms(u) / d)

    Args:
        lr: The largest relative step.
        beta2_decay: Power of the step count that gives the newest gradient's share.
        eps: Floors under the denominator (`None`: the precision of float32, or of float64 weights) and `rms(p)`.
        d: The root mean square to which an update is clipped.
        weight_decay: Decoupled weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -4.0], [1.0, 2.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Adafactor([w], lr=0.1).step()
        >>> w.detach()
        tensor([[ 2.7154, -3.7317],
                [ 0.7879,  1.7000]])

    Reference:
        Shazeer and Stern 2018, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", arXiv:1804.04235.
        Follows `torch.optim.Adafactor`. The class of that name in `transformers` has other arguments and results.
        For 16-bit weights torch takes their own precision as the floor, which shortens the steps many times over.
    """
    assert lr >= 0 and beta2_decay <= 0 and d >= 1 and weight_decay >= 0
    assert len(eps) == 2 and (eps[0] is None or eps[0] >= 0) and eps[1] >= 0

    floor = finfo(row_var).eps if eps[0] is None else eps[0]
    share = step**beta2_decay
    if p.ndim >= 2:
        row_var = lerp(row_var, mean(g * g, dim=-1), share)
        col_var = lerp(col_var, mean(g * g, dim=-2), share)
        scale = factored_rsqrt(row_var, col_var, floor)
    else:
        variance = lerp(variance, g * g, share)
        scale = rsqrt(variance)
    rate = maximum(eps[1], rms(p)) * minimum(lr, rsqrt(step))
    p = decay(p, lr, weight_decay) - rate * clip_rms(g * minimum(scale, 1 / floor), d)


@rule
def CAME(
    p: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    exp_avg_sq_row: Rows,
    exp_avg_sq_col: Cols,
    exp_avg_res_row: Rows,
    exp_avg_res_col: Cols,
    exp_avg_sq: Tensor,
    *,
    lr: float = 2e-4,
    eps: tuple[float, float] = (1e-30, 1e-16),
    clip_threshold: float = 1.0,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    weight_decay: float = 0.0,
) -> None:
    """Adafactor with momentum, and longer steps where the updates stay close to that momentum.

        v = factored average of g^2 + eps1, at beta2
        u = g / sqrt(v), clipped to a root mean square of clip_threshold
        m = beta1 * m + (1 - beta1) * u
        s = factored average of (u - m)^2 + eps2, at beta3
        p = p * (1 - lr * weight_decay) - lr * m / sqrt(s)        for a vector, v is whole and s is 1

    Args:
        lr: Learning rate.
        eps: Added to the squares of the gradient and of the residual.
        clip_threshold: The root mean square to which an update is clipped.
        betas: Decay rates of the momentum, the second moment and the residual.
        weight_decay: Decoupled weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -4.0], [1.0, 2.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> CAME([w]).step()
        >>> w.detach()
        tensor([[ 2.9976, -3.9980],
                [ 0.9981,  1.9976]])

    Reference:
        Luo et al. 2023, "CAME: Confidence-guided Adaptive Memory Efficient Optimization", arXiv:2307.02047.
        Follows came-pytorch, where `lr` has no default and row and column state drops the reduced axis.
    """
    beta1, beta2, beta3 = betas
    eps1, eps2 = eps
    assert lr >= 0 and eps1 >= 0 and eps2 >= 0 and clip_threshold > 0 and weight_decay >= 0
    assert 0 <= beta1 <= 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1

    if p.ndim >= 2:
        exp_avg_sq_row = ema(exp_avg_sq_row, mean(g * g, dim=-1) + eps1, beta2)
        exp_avg_sq_col = ema(exp_avg_sq_col, mean(g * g, dim=-2) + eps1, beta2)
        update = clip_rms(g * factored_rsqrt(exp_avg_sq_row, exp_avg_sq_col), clip_threshold)
        exp_avg = ema(exp_avg, update, beta1)
        residual = update - exp_avg
        exp_avg_res_row = ema(exp_avg_res_row, mean(residual * residual, dim=-1) + eps2, beta3)
        exp_avg_res_col = ema(exp_avg_res_col, mean(residual * residual, dim=-2) + eps2, beta3)
        update = exp_avg * factored_rsqrt(exp_avg_res_row, exp_avg_res_col)
    else:
        exp_avg_sq = ema(exp_avg_sq, g * g + eps1, beta2)
        exp_avg = ema(exp_avg, clip_rms(g * rsqrt(exp_avg_sq), clip_threshold), beta1)
        update = exp_avg
    p = decay(p, lr, weight_decay) - lr * update
