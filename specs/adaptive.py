"""The rules before Adam that give each weight a rate of its own."""

from optdsl.lang import Tensor, add_decay, clamp, ema, finfo, is_new, maximum, rule, sign, sqrt, where


@rule(sparse_unless=["weight_decay"])
def Adagrad(
    p: Tensor,
    g: Tensor,
    step: int,
    sum: Tensor,
    *,
    lr: float = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
) -> None:
    """The gradient, divided by the root of the sum of all its squares so far.

        s = s + g^2
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Args:
        lr: Learning rate.
        lr_decay: How fast the learning rate decays.
        weight_decay: Strength of the L2 penalty.
        initial_accumulator_value: The value at which the sum starts.
        eps: Added to the denominator.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Adagrad([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Duchi et al. 2011, "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization".
        Follows `torch.optim.Adagrad`.
    """
    assert lr >= 0 and lr_decay >= 0 and weight_decay >= 0 and initial_accumulator_value >= 0 and eps >= 0

    g = add_decay(g, p, weight_decay)
    sum = (initial_accumulator_value if is_new(sum) else sum) + g * g
    p = p - lr / (1 + (step - 1) * lr_decay) * g / (sqrt(sum) + eps)


@rule
def Adadelta(
    p: Tensor,
    g: Tensor,
    square_avg: Tensor,
    acc_delta: Tensor,
    *,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
) -> None:
    """The gradient, rescaled from its own recent size to that of the recent updates.

        v = rho * v + (1 - rho) * g^2
        d = sqrt((u + eps) / (v + eps)) * g
        u = rho * u + (1 - rho) * d^2
        p = p - lr * d

    Args:
        lr: Factor on the update.
        rho: Decay rate of both averages.
        eps: Added to both averages. It sets the size of the first updates.
        weight_decay: Strength of the L2 penalty.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Adadelta([w]).step()
        >>> w.detach()
        tensor([ 2.9968, -3.9968])

    Reference:
        Zeiler 2012, "ADADELTA: An Adaptive Learning Rate Method", arXiv:1212.5701. Follows `torch.optim.Adadelta`.
    """
    assert lr >= 0 and 0 <= rho <= 1 and eps >= 0 and weight_decay >= 0

    g = add_decay(g, p, weight_decay)
    square_avg = ema(square_avg, g * g, rho)
    delta = sqrt((acc_delta + eps) / (square_avg + eps)) * g
    acc_delta = ema(acc_delta, delta * delta, rho)
    p = p - lr * delta


@rule
def RMSprop(
    p: Tensor,
    g: Tensor,
    square_avg: Tensor,
    momentum_buffer: Tensor,
    grad_avg: Tensor,
    *,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
) -> None:
    """The gradient, divided by its recent root mean square.

        v = alpha * v + (1 - alpha) * g^2
        b = momentum * b + g / (sqrt(v) + eps)
        p = p - lr * b

    Args:
        lr: Learning rate.
        alpha: Decay rate of the averages.
        eps: Added to the denominator.
        weight_decay: Strength of the L2 penalty.
        momentum: Share of the buffer that a step keeps. At 0 there is no buffer.
        centered: Divide by the standard deviation: subtract the square of the average gradient from `v`.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> RMSprop([w]).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Tieleman and Hinton 2012, "Neural Networks for Machine Learning", lecture 6.5; centred in Graves 2013,
        arXiv:1308.0850. Follows `torch.optim.RMSprop`, except that a centred variance is at least one rounding of
        the stored `v`: below that the difference is noise, and dividing by it throws the weight away.
    """
    assert lr >= 0 and 0 <= alpha <= 1 and eps >= 0 and weight_decay >= 0 and momentum >= 0

    g = add_decay(g, p, weight_decay)
    square_avg = ema(square_avg, g * g, alpha)
    variance = square_avg
    if centered:
        grad_avg = ema(grad_avg, g, alpha)
        variance = maximum(square_avg - grad_avg * grad_avg, finfo(square_avg).eps * square_avg)
    update = g / (sqrt(variance) + eps)
    if momentum > 0:
        momentum_buffer = momentum * momentum_buffer + update
        update = momentum_buffer
    p = p - lr * update


@rule
def Rprop(
    p: Tensor,
    g: Tensor,
    prev: Tensor,
    step_size: Tensor,
    *,
    lr: float = 1e-2,
    etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50.0),
) -> None:
    """Steps that grow while a weight's gradient keeps its sign and shrink when it turns. For full batches.

        s = clamp(s * (etas[1] if g * prev > 0, etas[0] if g * prev < 0, else 1), *step_sizes)
        prev = 0 if g * prev < 0 else g
        p = p - s * sign(prev)

    Args:
        lr: The size of the first step. Later changes have no effect.
        etas: The factors by which a step shrinks and grows.
        step_sizes: The smallest and the largest step.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Rprop([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.9000, -3.9000])

    Reference:
        Riedmiller and Braun 1993, "A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP
        Algorithm". Follows `torch.optim.Rprop`, which does not undo the step before a turn.
    """
    shrink, grow = etas
    smallest, largest = step_sizes
    assert lr >= 0 and 0 < shrink < 1 < grow and 0 <= smallest <= largest

    trend = g * prev
    factor = where(trend > 0, grow, where(trend < 0, shrink, 1.0))
    step_size = clamp((lr if is_new(step_size) else step_size) * factor, smallest, largest)
    prev = where(trend < 0, 0.0, g)
    p = p - step_size * sign(prev)
