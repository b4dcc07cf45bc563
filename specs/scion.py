"""Steps to the edge of a norm's ball, with a norm for each kind of layer."""

from optdsl.lang import Matrix, Tensor, lerp, maximum, narrow, newton_schulz, rms, rule, sign, sqrt

EPS = 1e-8


def filter_size(p: Matrix) -> Tensor:
    """The number of weights that join one input channel to one output channel: 1 unless `p` is a convolution's."""
    size = 1
    for axis in (2, 3, 4):
        if p.ndim > axis:
            size = size * p.shape[axis]
    return size


def spectral_direction(d: Matrix, normalized: bool, at_least_one: bool, steps: int) -> Tensor:
    """`d` with all its singular values near the radius of a layer of its shape."""
    radius = sqrt(d.shape[0] / (d.shape[1] * filter_size(d) if normalized else 1))
    return (maximum(radius, 1) if at_least_one else radius) * newton_schulz(narrow(d), steps)


def line_direction(d: Matrix, by_output: bool, normalized: bool, transpose: bool) -> Tensor:
    """`d` with the weights of each output, or of each input, scaled to one length."""
    inputs = d.shape[0] if transpose else d.shape[1]
    factor = inputs if normalized else sqrt(inputs) if by_output else 1
    if by_output != transpose:
        row_scale = 1 / (factor * rms(d, dim=-1) + EPS)
        return d * row_scale
    column_scale = 1 / (factor * rms(d, dim=-2) + EPS)
    return d * column_scale


@rule
def Scion(
    p: Matrix,
    g: Tensor,
    momentum_buffer: Tensor,
    *,
    lr: float = 1e-3,
    momentum: float = 1.0,
    norm: str = "Auto",
    scale: float = 1.0,
    unconstrained: bool = False,
    normalized: bool | None = None,
    transpose: bool = False,
    max: bool = False,
    steps: int = 5,
) -> None:
    """Moves the weights towards the point of a norm's ball that most opposes the momentum, and so keeps them in it.

        d = (1 - momentum) * d + momentum * g
        p = (1 - lr) * p - lr * scale * direction(d)

        "Spectral", "SpectralConv"    sqrt(outputs / inputs) / (size of a filter) * newton_schulz(d)        in 16 bits
        "Sign"                        sign(d) / inputs
        "RowNorm"                     each row of d, at the length 1 / sqrt(inputs)
        "ColNorm", "BiasRMS"          each column of d, or the vector d, at a root mean square of 1

    Args:
        lr: Learning rate, which is also the share of the weights that a step forgets.
        momentum: The share of the new gradient in the average: 0.1 is the usual momentum of 0.9, and 1 keeps no state.
        norm: One of the above. "Auto" is "BiasRMS" for a vector or a number, and "Spectral" for the rest.
        scale: The ball's radius.
        unconstrained: Leave out the factor 1 - lr.
        normalized: Whether the direction shrinks with the number of inputs. `None` is yes, but no for "ColNorm".
        transpose: For "RowNorm" and "ColNorm": the rows are the inputs, as in an embedding.
        max: For "Spectral": raise the factor on the iteration to at least 1.
        steps: Number of Newton-Schulz iterations.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, -1.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Scion([w], lr=0.1, norm="Sign").step()
        >>> w.detach()
        tensor([[ 2.6500, -0.8500]])

    Reference:
        Pethick et al. 2025, "Training Deep Learning Models with Norm-Constrained LMOs", arXiv:2502.07529. Follows the
        authors' code, in LIONS-EPFL/scion. The last four arguments are the keys of its `norm_kwargs`. Its `init()`,
        which draws the first weights on the ball, has no counterpart.
    """
    assert lr >= 0 and 0 <= momentum <= 1 and scale >= 0 and 0 <= steps < 100 and p.ndim <= 5
    assert norm in ("Auto", "Spectral", "SpectralConv", "Sign", "RowNorm", "ColNorm", "BiasRMS")

    if momentum != 1:
        g = momentum_buffer = lerp(momentum_buffer, g, momentum)
    is_bias = norm == "BiasRMS" or (norm == "Auto" and p.ndim < 2)
    shrinks = not is_bias and (bool(normalized) or (normalized is None and norm != "ColNorm"))
    if is_bias or norm in ("RowNorm", "ColNorm"):
        direction = line_direction(g, norm == "RowNorm", shrinks, transpose and not is_bias)
    elif norm == "Sign":
        direction = sign(g) * (1 / p.shape[1] if shrinks else 1)
    else:
        direction = spectral_direction(g, shrinks, max, steps)
    p = (p if unconstrained else (1 - lr) * p) - lr * scale * direction
