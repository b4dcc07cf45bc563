"""Rules that replace a learning-rate schedule by an average of the weights."""

from optdsl.lang import (
    Scalar,
    Tensor,
    Weights,
    add_decay,
    debias,
    ema,
    is_new,
    lerp,
    maximum,
    rectification,
    rule,
    sqrt,
)


def warm_up(lr: float, step: int, warmup_steps: int) -> float:
    """The learning rate on a linear ramp."""
    return lr * (step / warmup_steps) if step < warmup_steps else lr


def advance(
    y: Tensor, z: Tensor, move: Tensor, momentum: float, weight: Tensor, weight_sum: Tensor
) -> tuple[Tensor, Tensor]:
    """`y` and `z` after `z` has moved and joined the average, which is never stored: `y` and `z` determine it."""
    share = weight / weight_sum if weight_sum != 0 else 0.0
    return lerp(y, z, share) - (1 - momentum * (1 - share)) * move, z - move


@rule
def AdamWScheduleFree(
    p: Tensor,
    g: Tensor,
    step: int,
    z: Weights,
    exp_avg_sq: Tensor,
    lr_max: Scalar,
    weight_sum: Scalar,
    *,
    lr: float = 2.5e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    warmup_steps: int = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
) -> None:
    """AdamW with no schedule. Call `eval()` before you validate or save the model, and `train()` to go on.

        v = Adam's second moment, debiased
        z = z - lr * (g / (sqrt(v) + eps) + weight_decay * p)        z starts as p
        x = the average of all z so far, with the weights t^r * max(lr)^weight_lr_power
        p = beta1 * x + (1 - beta1) * z in training, x in evaluation

    Args:
        lr: Learning rate.
        betas: The average's share of the point where gradients are taken, and the second moment's decay rate.
        eps: Added to the denominator.
        weight_decay: Weight decay, added to the normalised gradient.
        warmup_steps: Steps over which the rate rises linearly to `lr`.
        r: Power of the step count in a step's weight in the average.
        weight_lr_power: Power of the largest rate so far in that weight.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = AdamWScheduleFree([w], lr=0.1)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> w.detach()
        tensor([ 2.8500, -3.8500])

    Reference:
        Defazio et al. 2024, "The Road Less Scheduled", arXiv:2405.15682. Follows schedulefree, except that it
        starts in `train` mode and that each parameter counts its own steps.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0 and warmup_steps >= 0
    assert 0 < beta1 < 1 and 0 <= beta2 < 1

    if is_new(z) or lr_max == 0:  # Weights may be loaded after a step that only made the state.
        z = p
    rate = warm_up(lr, step, warmup_steps)
    lr_max = maximum(lr_max, rate)
    weight = step**r * lr_max**weight_lr_power
    weight_sum += weight
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    update = add_decay(g / (sqrt(debias(exp_avg_sq, beta2, step)) + eps), p, weight_decay)
    p, z = advance(p, z, rate * update, beta1, weight, weight_sum)


@AdamWScheduleFree.method
def eval(p: Tensor, z: Weights, *, betas: tuple[float, float]) -> None:
    """Set the parameters to the averaged weights."""
    p = lerp(p, z, 1 - 1 / betas[0])


@AdamWScheduleFree.method
def train(p: Tensor, z: Weights, *, betas: tuple[float, float]) -> None:
    """Set the parameters back to the point where gradients are taken."""
    p = lerp(p, z, 1 - betas[0])


@rule
def SGDScheduleFree(
    p: Tensor,
    g: Tensor,
    step: int,
    z: Weights,
    lr_max: Scalar,
    weight_sum: Scalar,
    *,
    lr: float = 1.0,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    warmup_steps: int = 0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
) -> None:
    """SGD with no schedule. Call `eval()` before you validate or save the model, and `train()` to go on.

        z = z - lr * (g + weight_decay * p)        z starts as p
        x = the average of all z so far, with the weights t^r * max(lr)^weight_lr_power
        p = momentum * x + (1 - momentum) * z in training, x in evaluation

    Args:
        lr: Learning rate.
        momentum: The average's share of the point where gradients are taken.
        weight_decay: Strength of the L2 penalty.
        warmup_steps: Steps over which the rate rises linearly to `lr`.
        r: Power of the step count in a step's weight in the average.
        weight_lr_power: Power of the largest rate so far in that weight.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = SGDScheduleFree([w], lr=0.1)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> w.detach()
        tensor([ 2.1000, -2.8000])

    Reference:
        Defazio et al. 2024, "The Road Less Scheduled", arXiv:2405.15682. Follows schedulefree, except that it
        starts in `train` mode and that each parameter counts its own steps.
    """
    assert lr >= 0 and 0 < momentum < 1 and weight_decay >= 0 and warmup_steps >= 0

    if is_new(z) or lr_max == 0:  # Weights may be loaded after a step that only made the state.
        z = p
    rate = warm_up(lr, step, warmup_steps)
    lr_max = maximum(lr_max, rate)
    weight = step**r * lr_max**weight_lr_power
    weight_sum += weight
    p, z = advance(p, z, rate * add_decay(g, p, weight_decay), momentum, weight, weight_sum)


@SGDScheduleFree.method  # type: ignore[no-redef]
def eval(p: Tensor, z: Weights, *, momentum: float) -> None:  # noqa: F811
    """Set the parameters to the averaged weights."""
    p = lerp(p, z, 1 - 1 / momentum)


@SGDScheduleFree.method  # type: ignore[no-redef]
def train(p: Tensor, z: Weights, *, momentum: float) -> None:  # noqa: F811
    """Set the parameters back to the point where gradients are taken."""
    p = lerp(p, z, 1 - momentum)


@rule
def RAdamScheduleFree(
    p: Tensor,
    g: Tensor,
    step: int,
    z: Weights,
    exp_avg_sq: Tensor,
    lr_max: Scalar,
    weight_sum: Scalar,
    *,
    lr: float = 2.5e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    r: float = 0.0,
    weight_lr_power: float = 2.0,
    silent_sgd_phase: bool = True,
) -> None:
    """AdamWScheduleFree with RAdam's rectification in place of a warm-up. Call `eval()` and `train()` as for that.

        v = Adam's second moment, debiased
        z = z - lr * RAdam's factor * (g / (sqrt(v) + eps) + weight_decay * p)        z starts as p
        x = the average of all z so far, with the weights t^r * max(lr * RAdam's factor)^weight_lr_power
        p = beta1 * x + (1 - beta1) * z in training, x in evaluation

    Args:
        lr: Learning rate.
        betas: The average's share of the point where gradients are taken, and the second moment's decay rate.
        eps: Added to the denominator.
        weight_decay: Weight decay, added to the normalised gradient.
        r: Power of the step count in a step's weight in the average.
        weight_lr_power: Power of the largest rate so far in that weight.
        silent_sgd_phase: Wait until the second moment can be trusted, which takes four steps. If off, step as SGD.

    Example:
        >>> import torch
        >>> w = torch.tensor([3.0, -4.0], requires_grad=True)
        >>> w.square().sum().backward()
        >>> optimizer = RAdamScheduleFree([w], lr=1.0)
        >>> for _ in range(6):
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> w.detach()
        tensor([ 2.9649, -3.9649])

    Reference:
        Defazio et al. 2024, "The Road Less Scheduled", arXiv:2405.15682. Follows schedulefree, except that it
        starts in `train` mode and that each parameter counts its own steps.
    """
    beta1, beta2 = betas
    assert lr >= 0 and eps >= 0 and weight_decay >= 0
    assert 0 < beta1 < 1 and 0 <= beta2 < 1

    if is_new(z) or lr_max == 0:  # Weights may be loaded after a step that only made the state.
        z = p
    rectifier = rectification(beta2, step)
    rate = lr * (rectifier if rectifier > 0 or silent_sgd_phase else 1.0)
    lr_max = maximum(lr_max, rate)
    weight = step**r * lr_max**weight_lr_power
    weight_sum += weight
    exp_avg_sq = ema(exp_avg_sq, g * g, beta2)
    update = g / (sqrt(debias(exp_avg_sq, beta2, step)) + eps) if rectifier > 0 else g
    p, z = advance(p, z, rate * add_decay(update, p, weight_decay), beta1, weight, weight_sum)


@RAdamScheduleFree.method  # type: ignore[no-redef]
def eval(p: Tensor, z: Weights, *, betas: tuple[float, float]) -> None:  # noqa: F811
    """Set the parameters to the averaged weights."""
    p = lerp(p, z, 1 - 1 / betas[0])


@RAdamScheduleFree.method  # type: ignore[no-redef]
def train(p: Tensor, z: Weights, *, betas: tuple[float, float]) -> None:  # noqa: F811
    """Set the parameters back to the point where gradients are taken."""
    p = lerp(p, z, 1 - betas[0])
