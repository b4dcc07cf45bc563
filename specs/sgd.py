"""Gradient descent, with momentum or with averaged weights."""

from optdsl.lang import Scalar, Tensor, Weights, add_decay, decay, is_new, lerp, maximum, rule


@rule(sparse_unless=["momentum", "weight_decay"])
def SGD(
    p: Tensor,
    g: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> None:
    """Stochastic gradient descent, with heavy-ball or Nesterov momentum.

        g = g + weight_decay * p
        b = momentum * b + (1 - dampening) * g        b starts as g
        p = p - lr * (g + momentum * b if nesterov else b)

    Args:
        lr: Learning rate.
        momentum: Share of the buffer that a step keeps. At 0 there is no buffer.
        dampening: Share of the gradient that is left out of the buffer.
        weight_decay: Strength of the L2 penalty.
        nesterov: Look one step of momentum ahead. Needs momentum and no dampening.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> SGD([w], lr=0.1, momentum=0.9).step()
        >>> w.detach()
        tensor([ 2.4000, -3.2000])

    Reference:
        Sutskever et al. 2013, "On the importance of initialization and momentum in deep learning".
        Follows `torch.optim.SGD`.
    """
    assert lr >= 0 and momentum >= 0 and weight_decay >= 0
    assert not nesterov or (momentum > 0 and dampening == 0)

    g = add_decay(g, p, weight_decay)
    if momentum != 0:
        momentum_buffer = g if is_new(momentum_buffer) else momentum * momentum_buffer + (1 - dampening) * g
        g = g + momentum * momentum_buffer if nesterov else momentum_buffer
    p = p - lr * g


@rule
def ASGD(
    p: Tensor,
    g: Tensor,
    step: int,
    eta: Scalar,
    mu: Scalar,
    ax: Weights,
    *,
    lr: float = 1e-2,
    lambd: float = 1e-4,
    alpha: float = 0.75,
    t0: float = 1e6,
    weight_decay: float = 0.0,
) -> None:
    """SGD at a decaying rate, with a running average of the weights in the state `ax`.

        p = p * (1 - lambd * eta) - eta * (g + weight_decay * p)        eta starts as lr
        ax = ax + mu * (p - ax)                                         mu starts as 1
        eta = lr / (1 + lambd * lr * t)^alpha
        mu = 1 / max(1, t - t0)

    Args:
        lr: Learning rate at the start.
        lambd: Decay of the weights and of the rate.
        alpha: Power with which the rate decays.
        t0: The step at which averaging starts.
        weight_decay: Strength of the L2 penalty.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> ASGD([w], lr=0.1).step()
        >>> w.detach()
        tensor([ 2.4000, -3.2000])

    Reference:
        Polyak and Juditsky 1992, "Acceleration of Stochastic Approximation by Averaging".
        Follows `torch.optim.ASGD`.
    """
    assert lr >= 0 and weight_decay >= 0

    if is_new(eta):
        eta, mu = lr, 1.0
    p = decay(p, eta, lambd) - eta * add_decay(g, p, weight_decay)
    ax = p if mu == 1 else lerp(ax, p, mu)
    eta = lr / (1 + lambd * lr * step) ** alpha
    mu = 1 / maximum(1.0, step - t0)
