"""Ideas that many rules share, written in the rule language and inlined where a spec calls them."""

from optdsl.lang.operations import clamp, maximum, mean, norm, rms, sqrt, sum
from optdsl.lang.types import Tensor

__all__ = [
    "add_decay",
    "cautious",
    "clip_rms",
    "debias",
    "decay",
    "ema",
    "newton_schulz",
    "rectification",
    "trust_ratio",
]


def ema(average: Tensor, value: Tensor, beta: Tensor) -> Tensor:
    """The next value of an exponential moving average that keeps the share `beta` of its past."""
    return beta * average + (1 - beta) * value


def debias(average: Tensor, beta: Tensor, step: Tensor) -> Tensor:
    """A moving average after `step` updates, without the pull towards the zero at which it started."""
    # The reciprocal is computed once per parameter, which saves a division per element.
    return average * (1 / (1 - beta**step))


def decay(p: Tensor, lr: Tensor, weight_decay: Tensor) -> Tensor:
    """The parameter after decoupled weight decay, as in AdamW."""
    return p * (1 - lr * weight_decay)


def add_decay(update: Tensor, p: Tensor, weight_decay: Tensor) -> Tensor:
    """A gradient or an update plus the gradient of an L2 penalty on `p`, as in SGD."""
    # Without the test, an infinite weight would give 0 * inf where there is no decay.
    return update + weight_decay * p if weight_decay != 0 else update


def rectification(beta2: float, step: int, threshold: float = 4.0) -> Tensor:
    """RAdam's factor on an adaptive step: 0 until the second moment averages over more than `threshold` steps."""
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * step * beta2**step / (1 - beta2**step)
    if rho > threshold:
        return sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    return 0.0


def trust_ratio(weight_norm: Tensor, update_norm: Tensor, clip: float | tuple[float, float] | None = None) -> Tensor:
    """The factor that makes an update as long as the weights, or 1 if either length is 0.

    `clip` bounds `weight_norm` first: a pair from both sides, a number from above.
    """
    if isinstance(clip, tuple):
        assert len(clip) == 2 and 0 <= clip[0] <= clip[1]
        weight_norm = clamp(weight_norm, *clip)
    elif clip is not None:
        assert clip >= 0
        weight_norm = clamp(weight_norm, max=clip)
    return 1.0 if weight_norm == 0 or update_norm == 0 else weight_norm / update_norm


def cautious(update: Tensor, g: Tensor, eps: float = 1e-3) -> Tensor:
    """The update without the elements that oppose the gradient, divided by the share that is left (at least `eps`)."""
    agrees = update * g > 0
    return update * agrees * (1 / maximum(mean(agrees), eps))


def clip_rms(update: Tensor, threshold: Tensor = 1.0) -> Tensor:
    """The update, scaled down if its root mean square is above `threshold`, as in Adafactor."""
    return update * (1 / maximum(rms(update) / threshold, 1.0))


def newton_schulz(
    x: Tensor,
    steps: int = 5,
    coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
) -> Tensor:
    """Each matrix of `x` with its singular values driven towards 1. Pass `bfloat16(x)` to iterate in 16 bits."""
    a, b, c = coefficients
    # The length of a Matrix's shape is the constant 2, so its rule gets no code for stacks.
    is_stack = len(x.shape) > 2 and x.numel() > x.shape[-2] * x.shape[-1]
    tall = x.shape[-2] > x.shape[-1]
    if tall:  # Work on the side whose Gram matrix is smaller.
        x = x.mT
    x = x / maximum(sqrt(sum(sum(x * x, dim=-1), dim=-2)), eps) if is_stack else x / maximum(norm(x), eps)
    for _ in range(steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    if tall:
        x = x.mT
    return x
