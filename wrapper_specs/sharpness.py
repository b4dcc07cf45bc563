"""The pass over elements that SAM makes. `optdsl/optim/wrapper` decides when it runs, and undoes it."""

from optdsl.lang import Tensor, dot, isfinite, rule, sqrt, total


@rule
def Sharpness(p: Tensor, g: Tensor, *, rho: float = 0.05, adaptive: bool = False) -> None:
    """The hyperparameters of SAM. The step is its base's, so this one is empty, and the pass is a further method."""


@Sharpness.method
def ascend(p: Tensor, g: Tensor, *, rho: float, adaptive: bool) -> None:
    """Move the distance `rho` along the gradient of the whole model. `adaptive` measures it relative to each weight."""
    scaled = p * g if adaptive else g
    length = sqrt(total(dot(scaled, scaled)))
    # After an overflow the weights stay, so that a loss scaler sees the overflow again and can skip the step.
    if isfinite(length):
        p = p + rho / (length + 1e-12) * (p * scaled if adaptive else scaled)
