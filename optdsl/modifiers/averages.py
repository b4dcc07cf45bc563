"""Modifiers that keep an average of the weights, with `eval()` and `train()` to switch to it and back."""

from optdsl.lang import Base, Scalar, Tensor, Weights, is_new, lerp, maximum, modifier


@modifier
def Averaged(
    p: Tensor, g: Tensor, base: Base, average: Weights, is_averaging: Scalar, *, lr: float, average_decay: float = 0.999
) -> None:
    """Keeps an exponential average of the weights. `eval()` puts it in the model, and `train()` takes it out again.

        average = average_decay * average + (1 - average_decay) * p        it starts as p after the first move

    Args:
        average_decay: The share of its past that the average keeps in a step.

    Example:
        >>> import torch
        >>> from optdsl.optim import SGD
        >>> w = torch.tensor([0.0])
        >>> w.grad = torch.tensor([-1.0])
        >>> optimizer = Averaged(SGD)([w], lr=1.0, average_decay=0.75)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> w
        tensor([1.2500])

    Reference:
        Follows `torch.optim.swa_utils.AveragedModel` with `get_ema_multi_avg_fn`. Buffers are not averaged.
    """
    assert 0 <= average_decay <= 1

    p = p + base(p, g)
    average = lerp(average, p, 1 - average_decay) if is_averaging != 0 else p
    is_averaging = is_averaging != 0 or lr != 0  # Weights may be loaded after a step that only made the state.


@Averaged.method
def step_without_gradient(p: Tensor, average: Weights, *, average_decay: float) -> None:
    """Follow a weight that stands still. `step()` does this for each parameter that has no gradient."""
    average = lerp(average, p, 1 - average_decay)


@Averaged.method
def eval(p: Tensor, average: Weights) -> None:
    """Exchange the parameters for their average."""
    p, average = average, p


@Averaged.method
def train(p: Tensor, average: Weights) -> None:
    """Put the weights that are trained back into the parameters."""
    p, average = average, p


@modifier
def ScheduleFree(
    p: Tensor,
    g: Tensor,
    base: Base,
    step: int,
    z: Weights,
    lr_max: Scalar,
    weight_sum: Scalar,
    *,
    lr: float,
    interpolation: float = 0.9,
    weight_decay_at_y: float = 0.0,
    warmup_steps: int = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
) -> None:
    """Replaces a schedule and momentum by an average. Call `eval()` before you validate or save, `train()` to go on.

        z = z + the base's change of z        z starts as p
        x = the average of all z so far, with the weights t^r * max(lr)^weight_lr_power
        p = interpolation * x + (1 - interpolation) * z in training, x in evaluation

    Take a base with no momentum, or set that to 0. The base's own weight decay acts on `z`.

    Args:
        interpolation: The average's share of the point where gradients are taken.
        weight_decay_at_y: Decoupled weight decay, measured at that point.
        warmup_steps: Steps over which the rate rises linearly to `lr`.
        r: Power of the step count in a step's weight in the average.
        weight_lr_power: Power of the largest rate so far in that weight.

    Example:
        >>> import torch
        >>> from optdsl.optim import SGD
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = ScheduleFree(SGD)([w], lr=0.1)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> w.detach()
        tensor([ 2.1000, -2.8000])

    Reference:
        Defazio et al. 2024, "The Road Less Scheduled", arXiv:2405.15682. Follows schedulefree's `ScheduleFreeWrapper`,
        whose `momentum` is `interpolation` here, since bases have a `momentum` of their own.
    """
    assert lr >= 0 and 0 < interpolation < 1 and weight_decay_at_y >= 0 and warmup_steps >= 0

    if is_new(z) or lr_max == 0:  # Weights may be loaded after a step that only made the state.
        z = p
    rate = lr * (step / warmup_steps) if step < warmup_steps else lr
    lr_max = maximum(lr_max, rate)
    weight = step**r * lr_max**weight_lr_power
    weight_sum += weight
    share = weight / weight_sum if weight_sum != 0 else 0.0
    decayed = -rate * weight_decay_at_y * p
    move = decayed + base(z + decayed, g, lr=rate)
    # The average is never stored: p and z determine it.
    p, z = lerp(p, z, share) + (1 - interpolation * (1 - share)) * move, z + move


@ScheduleFree.method  # type: ignore[no-redef]
def eval(p: Tensor, z: Weights, *, interpolation: float) -> None:  # noqa: F811
    """Set the parameters to the averaged weights."""
    p = lerp(p, z, 1 - 1 / interpolation)


@ScheduleFree.method  # type: ignore[no-redef]
def train(p: Tensor, z: Weights, *, interpolation: float) -> None:  # noqa: F811
    """Set the parameters back to the point where gradients are taken."""
    p = lerp(p, z, 1 - interpolation)
