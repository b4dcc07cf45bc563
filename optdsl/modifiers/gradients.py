"""Modifiers that alter the gradient before a rule sees it."""

from optdsl.lang import Base, Matrix, Tensor, dot, maximum, mean, minimum, modifier, norm


@modifier
def AdaptiveClip(p: Matrix, g: Tensor, base: Base, *, clip_factor: float = 0.01, clip_floor: float = 1e-3) -> None:
    """Clips each unit's gradient to a share of that unit's weights. A unit is one first index, or a whole vector.

        g = g * min(1, clip_factor * max(|p|, clip_floor) / max(|g|, 1e-6))        for each unit

    It needs no other parameter, so unlike `max_grad_norm` it works under `step_in_backward`.

    Args:
        clip_factor: The largest ratio of a unit's gradient to its weights.
        clip_floor: Floor under the weights' norm, which lets a unit leave zero.

    Example:
        >>> import torch
        >>> from optdsl.optim import SGD
        >>> w = torch.tensor([[3.0, 4.0], [3.0, 4.0]])
        >>> w.grad = torch.tensor([[9.0, 0.0], [0.1, 0.0]])
        >>> AdaptiveClip(SGD)([w], lr=1.0, clip_factor=0.1).step()
        >>> w
        tensor([[2.5000, 4.0000],
                [2.9000, 4.0000]])

    Reference:
        Brock et al. 2021, "High-Performance Large-Scale Image Recognition Without Normalization", arXiv:2102.06171.
    """
    assert clip_factor > 0 and clip_floor >= 0

    if p.ndim > 1:
        g = g * clipping(norm(p, dim=-1), norm(g, dim=-1), clip_factor, clip_floor)
    else:
        g = g * clipping(norm(p), norm(g), clip_factor, clip_floor)
    p = p + base(p, g)


def clipping(weight_norm: Tensor, gradient_norm: Tensor, factor: float, floor: float) -> Tensor:
    return minimum(1.0, factor * maximum(weight_norm, floor) / maximum(gradient_norm, 1e-6))


@modifier
def Centralized(p: Matrix, g: Tensor, base: Base) -> None:
    """Takes from each unit's gradient its mean. A unit is one first index; vectors are left as they are.

    Example:
        >>> import torch
        >>> from optdsl.optim import SGD
        >>> w = torch.zeros(1, 3)
        >>> w.grad = torch.tensor([[1.0, 2.0, 6.0]])
        >>> Centralized(SGD)([w], lr=1.0).step()
        >>> w
        tensor([[ 2.,  1., -3.]])

    Reference:
        Yong et al. 2020, "Gradient Centralization: A New Optimization Technique for Deep Neural Networks",
        arXiv:2004.01461.
    """
    if p.ndim > 1:
        g = g - mean(g, dim=-1)
    p = p + base(p, g)


@modifier
def OrthoGrad(p: Tensor, g: Tensor, base: Base) -> None:
    """Turns each parameter's gradient until it is at a right angle to the weights, and keeps its length.

        o = g - (p . g) / (p . p) * p
        g = o * |g| / |o|

    A gradient along the weights counts as zero, so a parameter of one element gets none once it has left zero.

    Example:
        >>> import torch
        >>> from optdsl.optim import SGD
        >>> w = torch.tensor([2.0, 0.0])
        >>> w.grad = torch.tensor([3.0, 4.0])
        >>> OrthoGrad(SGD)([w], lr=0.1).step()
        >>> w
        tensor([ 2.0000, -0.5000])

    Reference:
        Prieto et al. 2025, "Grokking at the Edge of Numerical Stability", arXiv:2501.04697.
    """
    across = g - dot(p, g) / (dot(p, p) + 1e-30) * p
    whole, left = norm(g), norm(across)
    g = across * (0.0 if left <= 1e-6 * whole else whole / left)  # so little is only rounding, and has no direction
    p = p + base(p, g)
