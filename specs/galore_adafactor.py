"""The Adafactor of the Hugging Face Trainer, on a projection of the gradient or on all of it."""

from optdsl.lang import (
    Cols,
    Inferred,
    Matrix,
    Rows,
    Tensor,
    amax,
    clip_rms,
    decay,
    is_new,
    lerp,
    maximum,
    mean,
    rms,
    rsqrt,
    rule,
    svd,
)


def factored(rows: Tensor, cols: Tensor, g: Tensor, share: float, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The new averages of the rows and the columns, and the gradient normalised by them."""
    rows, cols = lerp(rows, mean(g * g, dim=-1) + eps, share), lerp(cols, mean(g * g, dim=-2) + eps, share)
    return rows, cols, g * rsqrt(rows / mean(rows, dim=-2)) * rsqrt(cols)


@rule
def GaLoreAdafactor(
    p: Matrix,
    g: Tensor,
    step: int,
    exp_avg_sq_row: Rows,
    exp_avg_sq_col: Cols,
    exp_avg_sq: Tensor,
    projection: Inferred,
    low_rank_sq_row: Inferred,
    low_rank_sq_col: Inferred,
    *,
    lr: float = 1e-3,
    eps: tuple[float, float] = (1e-30, 1e-3),
    clip_threshold: float = 1.0,
    decay_rate: float = -0.8,
    weight_decay: float = 0.0,
    rank: int | None = 128,
    update_proj_gap: int = 200,
    scale: float = 1.0,
) -> None:
    """Adafactor at an absolute learning rate, in the leading singular directions of each gradient.

        P = the gradient's first `rank` singular vectors of its shorter side, found again every update_proj_gap steps
        u = Adafactor's clipped update of P.T @ g
        p = p * (1 - lr * weight_decay) - lr * scale * P @ u

    Args:
        lr: Learning rate.
        eps: The first is added to the squares of the gradient. The second has no effect, as in the Trainer.
        clip_threshold: The root mean square to which an update is clipped.
        decay_rate: Power of the step count that gives the newest gradient's share.
        weight_decay: Decoupled weight decay.
        rank: The number of directions. With `None`, and for a vector, nothing is projected. If only groups are given
            a rank, the other groups have `None`.
        update_proj_gap: Steps between decompositions.
        scale: Factor on a projected update.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -4.0], [1.0, 2.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> GaLoreAdafactor([w], lr=0.1, rank=1).step()
        >>> w.detach()
        tensor([[ 2.9474, -3.9149],
                [ 1.0526,  1.9149]])

    Reference:
        Zhao et al. 2024, "GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection", arXiv:2403.03507.
        Follows galore-torch, and with `rank=None` the `Adafactor` of transformers, both with `scale_parameter` and
        `relative_step` off. Those factor the last two axes, and here a parameter has one row per output channel.
    """
    assert lr >= 0 and len(eps) == 2 and eps[0] > 0 and eps[1] >= 0 and weight_decay >= 0
    assert clip_threshold > 0 and decay_rate <= 0
    assert (rank is None or rank >= 1) and update_proj_gap >= 1 and scale >= 0

    share = step**decay_rate
    if p.ndim < 2:
        exp_avg_sq = lerp(exp_avg_sq, g * g + eps[0], share)
        vector = g * rsqrt(exp_avg_sq)
        length = rms(vector)
        update = vector * (1 / maximum(length / clip_threshold, 1.0))
    elif rank is None:
        exp_avg_sq_row, exp_avg_sq_col, normalised = factored(exp_avg_sq_row, exp_avg_sq_col, g, share, eps[0])
        update = clip_rms(normalised, clip_threshold)
    else:
        is_tall = p.shape[0] >= p.shape[1]
        if is_new(projection) or (step - 1) % update_proj_gap == 0:
            u, values, vh = svd(g, maximum(rank, 1))  # the bound shows the compiler that the means divide by a count
            vectors = vh.mT if is_tall else u
            # A gradient of zeros has no directions, and leaves the old ones.
            projection = vectors if is_new(projection) else projection if amax(values, dim=-1) == 0 else vectors
        low = projection.mT @ (g.mT if is_tall else g)
        low_rank_sq_row, low_rank_sq_col, direction = factored(low_rank_sq_row, low_rank_sq_col, low, share, eps[0])
        direction = clip_rms(direction, clip_threshold)
        update = scale * (direction.mT @ projection.mT if is_tall else projection @ direction)
    p = decay(p, lr, weight_decay) - lr * update
