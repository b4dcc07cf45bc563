"""Modifiers that measure a step and leave it as it is."""

from optdsl.lang import Base, Scalar, Tensor, modifier, norm


@modifier
def Monitored(p: Tensor, g: Tensor, base: Base, grad_norm: Scalar, update_norm: Scalar, param_norm: Scalar) -> None:
    """Leaves three norms of each parameter in its state, from the sweep that updates it.

        grad_norm = |g|, as the rule sees it: unscaled and clipped
        update_norm = |the change of p|, with decay
        param_norm = |p|, after the step

    Example:
        >>> import torch
        >>> from optdsl.optim import SGD
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = Monitored(SGD)([w], lr=0.25)
        >>> optimizer.step()
        >>> [optimizer.state[w][name].item() for name in ("grad_norm", "update_norm", "param_norm")]
        [10.0, 2.5, 2.5]
    """
    change = base(p, g)
    p = p + change
    grad_norm, update_norm, param_norm = norm(g), norm(change), norm(p)
