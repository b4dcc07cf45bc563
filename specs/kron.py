"""A preconditioner that is learnt by gradient descent, with no decomposition."""

from optdsl.lang import (
    Cols,
    Inferred,
    Matrix,
    Rows,
    Tensor,
    amax,
    argsort,
    clamp,
    debias,
    ema,
    exp,
    eye,
    is_new,
    maximum,
    minimum,
    norm,
    randn_like,
    rms,
    rule,
    solve_triangular,
    sqrt,
    sum,
    take_along_dim,
    triu,
)

TINY = 1.1754943508222875e-38  # of float32

# One side of the preconditioner: whether it is triangular, that triangle, and a column that is its diagonal otherwise.
Side = tuple[bool, Tensor, Tensor]


def times(side: Side, x: Tensor) -> Tensor:
    is_triangular, triangle, diagonal = side
    return triangle @ x if is_triangular else diagonal * x


def transposed_times(side: Side, x: Tensor) -> Tensor:
    is_triangular, triangle, diagonal = side
    return triangle.mT @ x if is_triangular else diagonal * x


def transposed_solve(side: Side, x: Tensor) -> Tensor:
    is_triangular, triangle, diagonal = side
    return solve_triangular(triangle.mT, x, upper=False) if is_triangular else x / diagonal


def largest(side: Side) -> Tensor:
    is_triangular, triangle, diagonal = side
    return amax(abs(triangle)) if is_triangular else amax(abs(diagonal))


def spectral_bound(s: Tensor) -> Tensor:
    """A lower bound on the norm of a symmetric matrix, by power iteration from its longest column."""
    size = amax(abs(s))
    s = s * (1 / maximum(size, TINY))
    x = s @ take_along_dim(s, argsort(-sum(s * s, dim=-2), k=1), -1)
    stretched = s @ x
    return size * norm(stretched) / maximum(norm(x), TINY)


def fit(side: Side, a: Tensor, b: Tensor, rate: Tensor, scale: Tensor) -> Side:
    """One step towards the side under which the rows of `a` and of `b` have the same products, times `scale`."""
    is_triangular, triangle, diagonal = side
    if is_triangular:
        of_a, of_b = a @ a.mT, b @ b.mT
        triangle = scale * triangle - scale * rate / (spectral_bound(of_a + of_b) + TINY) * (
            triu(of_a - of_b) @ triangle
        )
    else:
        a_squares, b_squares = sum(a * a, dim=-1), sum(b * b, dim=-1)
        diagonal = scale * diagonal * (1 - rate * (a_squares - b_squares) / (amax(a_squares + b_squares) + TINY))
    return is_triangular, triangle, diagonal


def triangular_sides(p: Matrix, most: int, fewest_axes: int, mode: str | None) -> tuple[bool, bool]:
    rows, cols = p.shape[0], p.shape[1]
    allowed = (p.ndim >= fewest_axes) * (mode != "all_diag")
    longest = maximum(rows, cols) * (p.ndim > 1 or mode == "one_diag") * (mode in ("one_diag", "smart_one_diag"))
    left = allowed * (1 < rows <= most) * (rows != longest or rows == cols)
    right = allowed * (1 < cols <= most) * (cols != longest or (rows == cols and mode != "one_diag"))
    return left > 0, right > 0


def period(probability: float | None, step: int) -> Tensor:
    """The number of steps from one update of the preconditioner to the next."""
    share = clamp(exp(0.001 * (501 - step)), 0.03, 1) if probability is None else probability
    return -(-1 / share // 1)


@rule
def Kron(
    p: Matrix,
    g: Tensor,
    step: int,
    momentum_buffer: Tensor,
    left_triangle: Inferred,
    right_triangle: Inferred,
    left_diagonal: Rows,
    right_diagonal: Cols,
    *,
    lr: float = 3e-4,
    b1: float = 0.9,
    weight_decay: float = 0.0,
    preconditioner_update_probability: float | None = None,
    max_size_triangular: int = 8192,
    min_ndim_triangular: int = 2,
    memory_save_mode: str | None = None,
    momentum_into_precond_update: bool = True,
    precond_lr: float = 0.1,
    precond_init_scale: float = 1.0,
) -> None:
    """PSGD: momentum, whitened by two triangular factors that are fitted to it with random probes.

        m = the average gradient, without its bias
        A = QL @ m @ QR.T,    B = inverse(QL.T) @ noise @ inverse(QR)
        QL = QL - precond_lr * triu(A @ A.T - B @ B.T) @ QL / |A @ A.T + B @ B.T|        and QR likewise
        p = p - lr * (QL.T @ QL @ m @ QR.T @ QR + weight_decay * p)

    The update's root mean square is cut at 1.1.

    Args:
        lr: Learning rate.
        b1: Decay rate of the momentum.
        weight_decay: Decoupled weight decay, for matrices only.
        preconditioner_update_probability: The factors are fitted once in every `ceil(1 / this)` steps. `None` is 1 for
            500 steps, and then falls by 0.1% a step to 0.03.
        max_size_triangular: A longer side gets a diagonal factor.
        min_ndim_triangular: So does a parameter with fewer axes.
        memory_save_mode: "one_diag" makes the longer side diagonal, "smart_one_diag" does so unless the matrix is
            square, and "all_diag" makes both so.
        momentum_into_precond_update: Fit the factors to the momentum, and not to the gradient.
        precond_lr: Learning rate of the factors.
        precond_init_scale: The product of the factors starts at this multiple of the identity.

    Example:
        >>> import torch
        >>> w = torch.tensor([[3.0, 0.0], [0.0, -3.0]], requires_grad=True)
        >>> w.square().sum().backward()
        >>> Kron([w], lr=0.1).step()
        >>> w.detach().round(decimals=1).diagonal()
        tensor([ 2.8000, -2.8000])

    Reference:
        Li 2015, "Preconditioned Stochastic Gradient Descent", arXiv:1512.04202. Has the arguments of kron-torch, and
        follows `pytorch_optimizer.Kron`. That keeps a factor for each axis of a convolution, which here is a matrix
        with one row per output channel. It also counts the steps since the last fit, so while the probability falls,
        its fits come as often but in other steps. Here a gradient of zeros leaves the factors alone.
    """
    assert lr >= 0 and 0 <= b1 < 1 and weight_decay >= 0 and 0 <= precond_lr < 1 and precond_init_scale > 0
    assert preconditioner_update_probability is None or 0 < preconditioner_update_probability <= 1
    assert max_size_triangular >= 0 and min_ndim_triangular >= 0
    assert memory_save_mode in (None, "one_diag", "smart_one_diag", "all_diag")

    has_left, has_right = triangular_sides(p, max_size_triangular, min_ndim_triangular, memory_save_mode)
    scale = sqrt(precond_init_scale)
    if is_new(left_triangle) if has_left else is_new(left_diagonal):
        left_triangle, left_diagonal = (scale * eye(p.shape[0]), left_diagonal) if has_left else (left_triangle, scale)
    if is_new(right_triangle) if has_right else is_new(right_diagonal):
        right_triangle, right_diagonal = (
            (scale * eye(p.shape[1]), right_diagonal) if has_right else (right_triangle, scale)
        )
    left, right = (has_left, left_triangle, left_diagonal), (has_right, right_triangle, right_diagonal.mT)
    momentum_buffer = ema(momentum_buffer, g, b1)
    m = debias(momentum_buffer, b1, step)
    if step % period(preconditioner_update_probability, step) == 0:
        x = m if momentum_into_precond_update else g
        a = times(right, times(left, x).mT)
        b = transposed_solve(right, transposed_solve(left, randn_like(p)).mT)
        rate = precond_lr * (amax(abs(g)) > 0)  # the factors would grow without end on a momentum that only decays
        balance = sqrt(largest(right) / largest(left)) if p.ndim > 1 else 1  # keeps both in range, and changes no step
        left, right = fit(left, a.mT, b.mT, rate, balance), fit(right, a, b, rate * (p.ndim > 1), 1 / balance)
        left_triangle, left_diagonal, right_triangle = left[1], left[2], right[1]
        right_diagonal = right_diagonal if has_right else right[2].mT
    update = transposed_times(left, times(left, transposed_times(right, times(right, m.mT)).mT))
    p = p - lr * (update * minimum(1.1 / (rms(update) + 1e-6), 1) + weight_decay * (p.ndim > 1) * p)
