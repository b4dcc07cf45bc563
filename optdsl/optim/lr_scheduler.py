"""The one-cycle schedule of learning rate and momentum."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optdsl.optim.wrapper._arguments import checked_count, checked_number, checked_optimizer

__all__ = ["OneCycleScheduler"]

_EASINGS: dict[str, Callable[[float], float]] = {
    "linear": lambda x: x,
    "cosine": lambda x: (1 - math.cos(math.pi * x)) / 2,
}
_FORMAT = "OneCycleScheduler/1"
_SETTINGS = (
    "total_size",
    "max_lr",
    "warmup_ratio",
    "phases",
    "base_ratio",
    "final_ratio",
    "cycle_momentum",
    "base_momentum",
    "max_momentum",
)


class OneCycleScheduler(LRScheduler):
    """Raise the learning rate to a peak and lower it again, while momentum does the opposite. Step it every batch.

    Args:
        optimizer: any `torch.optim.Optimizer`.
        total_size: the number of steps in the cycle. After them the last values hold.
        max_lr: the peak, for all groups or for each. `None` takes each group's `lr`.
        warmup_ratio: the share of the cycle that comes before the peak.
        phases: the shapes of the rise and of the fall, each "linear" or "cosine". `None` is ("linear", "cosine").
        base_ratio: the first learning rate, as a share of the peak.
        final_ratio: the last learning rate, as a share of the peak. `None` is `base_ratio * 1e-4`.
        cycle_momentum: whether to set each group's `momentum`, or else its `betas[0]`.
        base_momentum: the momentum at the peak, for all groups or for each.
        max_momentum: the momentum at both ends, for all groups or for each.
        last_epoch: to resume after n steps, n - 1.

    Smith 2018, "A disciplined approach to neural network hyper-parameters", arXiv 1803.09820.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_size: int,
        max_lr: float | Sequence[float] | None = None,
        warmup_ratio: float = 0.3,
        phases: Sequence[str] | None = None,
        base_ratio: float = 0.2,
        final_ratio: float | None = None,
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        groups = checked_optimizer("optimizer", optimizer).param_groups
        size = checked_number("total_size", total_size, 1)
        self.total_size = int(size) if size.is_integer() else size
        self.max_lr = None if max_lr is None else _checked_per_group("max_lr", max_lr, len(groups), math.inf)
        self.warmup_ratio = checked_number("warmup_ratio", warmup_ratio, 0, 1)
        self.phases = ("linear", "cosine") if phases is None else _checked_phases(phases)
        self.base_ratio = checked_number("base_ratio", base_ratio, 0, 1)
        final_ratio = self.base_ratio * 1e-4 if final_ratio is None else final_ratio
        self.final_ratio = checked_number("final_ratio", final_ratio, 0, 1)
        self.cycle_momentum = bool(cycle_momentum)
        self.base_momentum = _checked_per_group("base_momentum", base_momentum, len(groups), 1)
        self.max_momentum = _checked_per_group("max_momentum", max_momentum, len(groups), 1)
        last_epoch = checked_count("last_epoch", last_epoch, -1)
        if cycle_momentum and all(_momentum_of(group) is None for group in groups):
            raise ValueError(
                f"cycle_momentum needs 'momentum' or 'betas', and {type(optimizer).__name__}'s groups have neither: "
                "pass cycle_momentum=False"
            )
        # torch demands this key on resuming. A group without it has met no scheduler, so its `lr` is the initial one.
        for group in groups:
            _initial_lr(group)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        """The learning rates at `last_epoch`. As in torch's cyclic schedulers, this also sets the momenta."""
        groups = self.optimizer.param_groups
        peaks = self._initial_lrs() if self.max_lr is None else _for_each_group("max_lr", self.max_lr, len(groups))
        height, low = self._position()
        if self.cycle_momentum:
            at_peak = _for_each_group("base_momentum", self.base_momentum, len(groups))
            at_ends = _for_each_group("max_momentum", self.max_momentum, len(groups))
            for group, base, top in zip(groups, at_peak, at_ends, strict=True):
                _set_momentum(group, top - (top - base) * height)
        return [peak * (low + (1 - low) * height) for peak in peaks]

    def state_dict(self) -> dict[str, Any]:
        """The settings, the position in the cycle and the groups' present values, as plain Python data."""
        groups = self.optimizer.param_groups
        momenta = [_momentum_of(group) if self.cycle_momentum else None for group in groups]
        return {
            "format": _FORMAT,
            **{name: copy.copy(getattr(self, name)) for name in _SETTINGS},
            "last_epoch": self.last_epoch,
            "step_count": self._step_count,
            "initial_lrs": self._initial_lrs(),
            "lrs": [float(group["lr"]) for group in groups],
            "momenta": [None if momentum is None else float(momentum) for momentum in momenta],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue the saved cycle. The groups get their saved values, so the optimizer may load before or after."""
        groups = self.optimizer.param_groups
        if state_dict.get("format") != _FORMAT:
            raise ValueError(f"the checkpoint's 'format' is {state_dict.get('format')!r}, and must be {_FORMAT!r}")
        for key in (*_SETTINGS, "last_epoch", "step_count", "initial_lrs", "lrs", "momenta"):
            if key not in state_dict:
                raise ValueError(f"the checkpoint lacks {key!r}")
        for key in ("initial_lrs", "lrs", "momenta"):
            _for_each_group(f"the checkpoint's {key!r}", list(state_dict[key]), len(groups))

        for name in _SETTINGS:
            setattr(self, name, copy.copy(state_dict[name]))
        self.last_epoch, self._step_count = state_dict["last_epoch"], state_dict["step_count"]
        self.base_lrs, self._last_lr = list(state_dict["initial_lrs"]), list(state_dict["lrs"])
        # The saved values and not this schedule's own: in a SequentialLR, another scheduler may be in charge.
        for group, lr, momentum in zip(groups, state_dict["lrs"], state_dict["momenta"], strict=True):
            group["lr"] = _updated(group["lr"], lr)
            if momentum is not None:
                _set_momentum(group, momentum)

    def _initial_lrs(self) -> list[float]:
        """Each group's `lr` before any schedule. A group that was added since the last step joins the cycle here."""
        added = self.optimizer.param_groups[len(self.base_lrs) :]
        lrs = [*map(float, self.base_lrs), *map(_initial_lr, added)]
        # Kept as floats: reading a tensor at every step would wait for its device.
        self.base_lrs = list(lrs)
        return lrs

    def _position(self) -> tuple[float, float]:
        """The height in the cycle, from 0 to 1, and the share of the peak that height 0 stands for in this phase."""
        progress = min(max(self.last_epoch, 0) / self.total_size, 1)
        rise, fall = (_EASINGS[phase] for phase in self.phases)
        if self.warmup_ratio > 0 and progress <= self.warmup_ratio:
            return rise(progress / self.warmup_ratio), self.base_ratio
        return 1 - fall((progress - self.warmup_ratio) / (1 - self.warmup_ratio)), self.final_ratio


def _checked_phases(phases: object) -> tuple[str, ...]:
    names = tuple(phases) if isinstance(phases, Iterable) else ()
    if len(names) != 2 or not all(isinstance(name, str) and name in _EASINGS for name in names):
        raise ValueError(f"phases must be two of 'linear' and 'cosine', not {phases!r}")
    return tuple(map(str, names))


def _checked_per_group(name: str, value: object, count: int, high: float) -> float | list[float]:
    if not isinstance(value, Iterable) or isinstance(value, str) or getattr(value, "ndim", 1) == 0:
        return checked_number(name, value, 0, high)
    return _for_each_group(name, [checked_number(name, item, 0, high) for item in value], count)


def _for_each_group(name: str, value: float | list[float], count: int) -> list[float]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values, and the optimizer has {count} parameter groups")
    return value


def _initial_lr(group: dict[str, Any]) -> float:
    lr = group["lr"]
    return float(group.setdefault("initial_lr", lr.detach().clone() if isinstance(lr, Tensor) else lr))


def _momentum_of(group: dict[str, Any]) -> Any:
    if group.get("momentum") is not None:
        return group["momentum"]
    return None if group.get("betas") is None else group["betas"][0]


def _set_momentum(group: dict[str, Any], value: float) -> None:
    if group.get("momentum") is not None:
        group["momentum"] = _updated(group["momentum"], value)
    elif group.get("betas") is not None:
        first, *others = group["betas"]
        group["betas"] = (_updated(first, value), *others)


def _updated(current: object, value: float) -> float | Tensor:
    """The new value for a group. A tensor is filled in place, since a compiled or captured step holds on to it."""
    return current.fill_(value) if isinstance(current, Tensor) else value
