"""Adam with one second moment for a whole block of weights."""

from optdsl.lang import Scalar, Tensor, debias, decay, ema, mean, rule, sqrt


@rule
def AdamMini(
    p: Tensor,
    g: Tensor,
    m: Tensor,
    vmean: Scalar,
    step: int,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> None:
    """AdamW with one second moment for each block, and so half the state. A block is a parameter, or one of its chunks.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * mean(g^2)
        p = p * (1 - lr * weight_decay) - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    Set the blocks with the option `chunks`, under which each chunk is a parameter of its own. The authors' blocks for a
    transformer are the heads of queries and keys (`chunks` is their number), each row of the other matrices and each
    element of a bias (`chunks="each"`), and the whole weight of a norm. They decay neither biases nor norms.
    `create_optimizer` sets these blocks, with rows in place of heads.

    Args:
        lr: Learning rate.
        betas: Decay rates of the average gradient and of the block's mean square.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.

    Example:
        >>> import torch
        >>> w = torch.tensor([7.0, -1.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> AdamMini([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 6.8600, -0.9800])

    Reference:
        Zhang et al. 2024, "Adam-mini: Use Fewer Learning Rates To Gain More", arXiv:2406.16793. Follows the authors'
        package adam-mini, which finds the blocks from the parameters' names. Here names decide nothing.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and 0 <= beta1 < 1 and 0 <= beta2 < 1

    m = ema(m, g, beta1)
    vmean = ema(vmean, mean(g * g), beta2)
    p = decay(p, lr, weight_decay) - lr / (sqrt(debias(vmean, beta2, step)) + eps) * debias(m, beta1, step)
