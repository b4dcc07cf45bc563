"""AdamW on a gradient whose slow part is amplified."""

from optdsl.lang import Tensor, decay, ema, exp, maximum, minimum, norm, rule, sqrt


def overfitting(train_loss: float | None, eval_loss: float | None) -> float:
    """The share of the validation loss by which it exceeds the training loss."""
    if train_loss is None or eval_loss is None:
        return 0.0
    return maximum(eval_loss - train_loss, 0.0) / eval_loss if eval_loss > 0 else 0.0


@rule
def GrokAdamW(
    p: Tensor,
    g: Tensor,
    step: int,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grok_ema: Tensor,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    alpha_init: float = 0.98,
    lamb: float = 2.0,
    gamma: float = 0.0,
    layer: int | None = None,
    grokking_signal: float | None = None,
    grokking_signal_decay_rate: float = 0.1,
    gradient_clipping: float = 1.0,
    train_loss: float | None = None,
    eval_loss: float | None = None,
) -> None:
    """AdamW on the gradient plus a multiple of its average, which is meant to bring generalisation forward.

        g = g, scaled down to a norm of gradient_clipping
        e = a * e + (1 - a) * g,  a = alpha_init * exp(-grokking_signal_decay_rate * grokking_signal)
        m, v = Adam's averages of g + lamb * e, where m decays at beta1 * (1 - gamma)^layer
        p = p * (1 - lr * weight_decay) - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)

    Args:
        lr: Learning rate.
        betas: Decay rates of the averages of the amplified gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        alpha_init: Decay rate of the slow part, without a signal.
        lamb: Factor on the slow part.
        gamma: The share by which the momentum's decay rate falls from layer to layer.
        layer: The depth of a group's parameters, from 0. `gamma` needs it.
        grokking_signal: How much the model overfits. `None` is the share of `eval_loss` that exceeds `train_loss`.
        grokking_signal_decay_rate: How much the signal shortens the memory of the slow part.
        gradient_clipping: The largest norm of each parameter's gradient. 0 does not clip.
        train_loss: The last training loss. Write it to the groups as the run goes on.
        eval_loss: The last validation loss, likewise.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> GrokAdamW([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.8970, -3.8960])

    Reference:
        Builds on Lee et al. 2024, "Grokfast: Accelerated Grokking by Amplifying Slow Gradients", arXiv:2405.20233.
        Follows grokadamw, where `gamma` is 0.1 and `layer` is each parameter's place in its group. For the same steps,
        pass `gamma=0.1, layer=0` and the groups `[{"params": [p], "layer": i} for i, p in enumerate(params)]`.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and lamb >= 0 and gradient_clipping >= 0
    assert 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= alpha_init <= 1 and 0 <= gamma < 1
    assert grokking_signal_decay_rate >= 0 and (grokking_signal is None or grokking_signal >= 0)
    assert gamma == 0 if layer is None else layer >= 0, (
        "gamma needs layers: pass layer=0, and the groups [dict(params=[p], layer=i) for i, p in enumerate(params)]"
    )

    if gradient_clipping > 0:
        g = g * minimum(gradient_clipping / (norm(g) + 1e-6), 1.0)
    signal = overfitting(train_loss, eval_loss) if grokking_signal is None else grokking_signal
    grok_ema = ema(grok_ema, g, alpha_init * exp(-grokking_signal_decay_rate * signal))
    g = g + lamb * grok_ema
    exp_avg = ema(exp_avg, g, beta1 if layer is None else beta1 * (1 - gamma) ** layer)
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    p = decay(p, lr, weight_decay) - lr * sqrt(1 - beta2**step) / (1 - beta1**step) * exp_avg / (sqrt(exp_avg_sq) + eps)
