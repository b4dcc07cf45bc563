"""The passes over elements that Lookahead and Scout make. `optdsl/optim/wrapper` decides when each runs."""

from optdsl.lang import Scalar, Tensor, abs, clamp, finfo, lerp, maximum, minimum, rule, sqrt, sum


@rule
def SlowWeights(
    p: Tensor,
    g: Tensor,
    slow: Tensor,
    previous: Tensor,
    squares: Tensor,
    highest: Tensor,
    lowest: Tensor,
    coherence: Scalar,
    *,
    rate: float = 0.0,
    count: float = 2.0,
) -> None:
    """The state of the wrappers. The step is their base's, so this one is empty, and the passes are further methods.

    `previous` holds the weights after the last step. Of the `count` updates since the last synchronisation, `squares`
    is the sum of squared deviations from their mean, and `highest` and `lowest` are the extremes. The mean needs no
    state, since the updates add up to `previous - slow`.
    """


@SlowWeights.method
def synchronise(p: Tensor, slow: Tensor, *, rate: float) -> None:
    """Keep the share `rate` of the way from the slow weights to the fast ones."""
    # From the nearer end, so that a rate of 1 is exact. At 0 the slow weights survive fast ones that diverged.
    near, far = (slow, p) if rate < 0.5 else (p, slow)
    slow = slow if rate == 0 else lerp(near, far, minimum(rate, 1 - rate))
    p = slow


@SlowWeights.method
def record_first(p: Tensor, previous: Tensor) -> None:
    """Take in a period's first update. It has no spread, and `previous - slow` gives it back."""
    previous = p


def with_update(
    p: Tensor, slow: Tensor, previous: Tensor, squares: Tensor, highest: Tensor, lowest: Tensor, count: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Welford's recurrence for update number `count`, from 2 on."""
    update, earlier_sum = p - previous, previous - slow
    if count == 2:
        squares, highest, lowest = 0.0, earlier_sum, earlier_sum
    deviation = update - earlier_sum * (1 / (count - 1))
    return squares + (count - 1) / count * deviation * deviation, maximum(highest, update), minimum(lowest, update)


@SlowWeights.method
def record_second(p: Tensor, slow: Tensor, previous: Tensor, squares: Tensor, highest: Tensor, lowest: Tensor) -> None:
    """Start the statistics. As a case of `record`, this would change its variant twice in every period."""
    squares, highest, lowest = with_update(p, slow, previous, squares, highest, lowest, 2)
    previous = p


@SlowWeights.method
def record(
    p: Tensor, slow: Tensor, previous: Tensor, squares: Tensor, highest: Tensor, lowest: Tensor, *, count: float
) -> None:
    """Take in a later update that does not end the period."""
    squares, highest, lowest = with_update(p, slow, previous, squares, highest, lowest, count)
    previous = p


@SlowWeights.method
def measure(
    p: Tensor,
    slow: Tensor,
    previous: Tensor,
    squares: Tensor,
    highest: Tensor,
    lowest: Tensor,
    coherence: Scalar,
    *,
    count: float,
) -> None:
    """Take in a period's last update, and find the parameter's coherence. That is NaN if no element varied."""
    assert count >= 2
    all_squares, top, bottom = with_update(p, slow, previous, squares, highest, lowest, count)
    average = (p - slow) * (1 / count)
    above, below = top - average, average - bottom
    c = sqrt(all_squares * (1 / (count - 1))) / maximum(above, below)  # optdsl: ignore[negative-root]
    # These bounds hold for any `count` numbers. They keep c sound where the squares underflow or overflow.
    c = clamp(c if c == c else 0.0, sqrt(count) / (count - 1), sqrt(count / (count - 1)))
    # Equal steps change a weight by amounts that differ by up to one ulp. That is rounding, not variation.
    varied = above + below > finfo(slow).eps * maximum(abs(p), abs(slow))
    coherence = sum(c if varied else 0.0) / sum(varied)
