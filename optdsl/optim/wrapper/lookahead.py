"""Lookahead: slow weights that follow another optimizer's fast ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from optdsl_wrappers import SlowWeights
from torch import Tensor
from torch.nn.parameter import UninitializedParameter
from torch.optim import Optimizer

from optdsl.optim.wrapper import _checkpoint
from optdsl.optim.wrapper._arguments import checked_count, checked_inner, checked_number, explaining
from optdsl.optim.wrapper._checkpoint import Progress
from optdsl.optim.wrapper._delegate import parts_of
from optdsl.optim.wrapper._wrapper import Wrapper
from optdsl.runtime import layers
from optdsl.runtime.layers import Buffers, StateDict

_COUNTING = layers.Needs(whole_steps="counts steps, and keeps slow weights for the parameters of the last one")
# Of the authors' code, timm and pytorch-optimizer.
_OTHER_SPELLINGS = {
    "optimizer": "base_optimizer",
    "alpha": "sync_rate",
    "la_alpha": "sync_rate",
    "k": "sync_period",
    "la_steps": "sync_period",
}


class Lookahead(Wrapper):
    """Let `base_optimizer` take `sync_period` steps, then keep the fraction `sync_rate` of the way that they went.

        slow = slow + sync_rate * (fast - slow);  fast = slow

    The model holds the fast weights. `param_groups`, `defaults`, `state` and any further public attribute are the
    base's own, so schedulers and `GradScaler` act on the real parameters.

    Args:
        base_optimizer: any `torch.optim.Optimizer`.
        sync_rate: from 0 (discard the steps) to 1 (keep them whole).
        sync_period: the number of steps between synchronisations.

    Example:
        >>> optimizer = Lookahead(torch.optim.AdamW(torch.nn.Linear(4, 2).parameters()))

    Zhang et al. 2019, "Lookahead Optimizer: k steps forward, 1 step back", arXiv 1907.08610.
    """

    # The name in checkpoints, which a user's subclass keeps.
    _kind = "Lookahead"

    # The parameters' versions after a first step at lr=0, by which a distributed checkpoint makes state.
    # Weights that are loaded next are still the first ones, so the slow weights start from them.
    _unmoved: Sequence[tuple[Tensor, int]] = ()

    @explaining(_OTHER_SPELLINGS)
    def __init__(self, base_optimizer: Optimizer, sync_rate: float = 0.5, sync_period: int = 6) -> None:
        self.base_optimizer = checked_inner("base_optimizer", base_optimizer)
        self.sync_rate = sync_rate
        self.sync_period = sync_period
        self._buffers: dict[Tensor, Buffers] = {}
        self._steps = 0
        self._steps_since_sync = 0
        self._showing_slow_weights = False
        super().__init__()

    @property
    def sync_rate(self) -> float:
        return self._sync_rate

    @sync_rate.setter
    def sync_rate(self, value: float) -> None:
        self._sync_rate = checked_number("sync_rate", value, 0, 1)

    @property
    def sync_period(self) -> int:
        return self._sync_period

    @sync_period.setter
    def sync_period(self, value: int) -> None:
        self._sync_period = checked_count("sync_period", value, 1)

    def step(self, closure: Callable[[], Any] | None = None, **settings: Any) -> Any:
        """Take one step of the base, which gets the arguments, and synchronise if that ends a period."""

        def step_and_follow() -> Any:
            buffers = self._before_step()
            closures = () if closure is None else (layers.apart(closure),)
            loss = self.base_optimizer.step(*closures, **settings)
            self._after_step(buffers)
            return loss

        return self._integrity.change(step_and_follow)

    def sync_params(self, sync_rate: float = 0.0) -> None:
        """Synchronise now, at this rate. The default goes back to the slow weights. Periods end when they would."""
        rate = checked_number("sync_rate", sync_rate, 0, 1)
        self._refuse_on_slow_weights("sync_params")
        self._guard.refuse_between_steps(self.param_groups, "sync_params")
        if not self._is_training():
            raise RuntimeError("sync_params() cannot run in eval mode, whose weights are others: call train() first")
        self._buffers = self._fitted_buffers(start_new=False)
        self._integrity.change(lambda: self._synchronise(rate))

    @contextmanager
    def slow_weights(self) -> Iterator[None]:
        """Put the slow weights in the model for the length of a `with` block, then restore the fast ones exactly."""
        self._guard.refuse_between_steps(self.param_groups, "slow_weights")
        buffers = self._fitted_buffers(start_new=False)
        fast = {param: param.detach().clone() for param in buffers}
        was_training = self._is_training()
        was_showing, self._showing_slow_weights = self._showing_slow_weights, True
        try:
            layers.overwrite({param: own["slow"] for param, own in buffers.items()})
            yield
        finally:
            if self._is_training() != was_training:  # the fast weights belong to the mode that they were taken in
                self.train() if was_training else self.eval()
            layers.overwrite(fast)
            self._showing_slow_weights = was_showing

    def extra_repr(self) -> str:
        return f"sync_rate={self.sync_rate}, sync_period={self.sync_period}"

    def __getstate__(self) -> dict[str, Any]:
        own = {"_buffers": layers.all_for_saving(self._buffers), "_showing_slow_weights": False, "_unmoved": ()}
        return super().__getstate__() | own

    @cached_property
    def _passes(self) -> layers.Passes:
        return layers.make_passes(SlowWeights, list(parts_of(self.base_optimizer)))

    def _needs(self) -> layers.Needs:
        return _COUNTING

    def _check_engine(self) -> None:
        self._guard.require(self.param_groups, self._needs())

    def _buffer_dtypes(self, group: dict[str, Any], param: Tensor) -> dict[str, torch.dtype]:
        """What is kept, and saved, for each parameter."""
        return {"slow": layers.buffer_dtype(group, param)}

    def _new_buffers(self, group: dict[str, Any], param: Tensor) -> Buffers:
        return {"slow": layers.copy_weights(self.base_optimizer, group, param)}

    def _observing_pass(self, count: int, ends_period: bool) -> str | None:
        """The pass that sees the weights after update number `count` since the last synchronisation."""
        return None

    def _rate(self) -> float | Tensor:
        """The rate for the period that has just ended."""
        return self.sync_rate

    def _before_backward(self) -> None:
        self._buffers = self._before_step()  # the first slow weights are those before the step

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self) -> dict[Tensor, Buffers]:
        self._integrity.require()
        self._refuse_graph_capture()
        self._refuse_on_slow_weights("step")
        self._check_engine()
        buffers = self._fitted_buffers(start_new=True)
        if len(buffers) != len(self._buffers):
            labelled = [
                (param, f"parameter {i}") for i, param in enumerate(layers.parameters_of(self)) if param in buffers
            ]
            layers.refuse_common_elements(type(self).__name__, labelled)
        count, ends_period = self._steps_since_sync + 1, (self._steps + 1) % self.sync_period == 0
        observing = self._observing_pass(count, ends_period)
        for name in filter(None, (observing, "synchronise" if ends_period else None)):
            self._passes.compile(name, self.base_optimizer, buffers, name == observing, rate=0.0, count=count)
        return buffers

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, buffers: dict[Tensor, Buffers]) -> None:
        layers.begin_storing()
        self._buffers = buffers
        self._mark_as_started()
        self._steps += 1
        self._steps_since_sync += 1
        ends_period = self._steps % self.sync_period == 0
        if name := self._observing_pass(self._steps_since_sync, ends_period):
            # Rounded to nearest, a 16-bit sum would stop growing in a long period.
            self._run_pass(name, at_random=True)
        if ends_period:
            self._synchronise(self._rate())
        if self._steps == 1 and all(_is_zero(group.get("lr")) for group in self.param_groups):
            self._unmoved = [
                (param, layers.torch_private.version_of(param)) for param in self._buffers if not param.is_inference()
            ]

    def _run_pass(self, name: str, rate: float | Tensor = 0.0, at_random: bool = False) -> bool:
        arguments = {"rate": rate, "count": self._steps_since_sync}
        return self._passes.run(name, self.base_optimizer, self._buffers, self._steps, at_random, **arguments)

    def _synchronise(self, rate: float | Tensor) -> None:
        has_rounded_at_random = self._run_pass("synchronise", rate)
        if has_rounded_at_random:  # the fast and the slow weights then drew different bits
            self._run_pass("synchronise", rate=0.0)
        self._buffers = {param: own for param, own in self._buffers.items() if _is_trained(param)}
        self._steps_since_sync = 0

    def _mark_as_started(self) -> None:
        # torch.distributed.checkpoint steps an optimizer whose `state` is empty, as plain SGD's always is. Saving
        # would then move the period on. An empty entry stops that, and to the base it means no state.
        if self._buffers and not self.state:
            self.state[next(iter(self._buffers))] = {}

    def _fitted_buffers(self, start_new: bool) -> dict[Tensor, Buffers]:
        """Buffers for the parameters as they are now: between steps they may be moved, cast or replaced."""
        for param, version in self._unmoved:
            if layers.torch_private.version_of(param) != version:
                self._buffers.pop(param, None)
        self._unmoved = () if start_new else self._unmoved
        fitted: dict[Tensor, Buffers] = {}
        unfit = []
        for group in self.param_groups:
            for param in group["params"]:
                own = self._buffers.get(param)
                if own is not None and (slow := own["slow"]).shape == param.shape:
                    fitted[param] = own
                    if slow.dtype != layers.buffer_dtype(group, param) or slow.device != param.device:
                        unfit.append((group, param))
                elif start_new and _is_trained(param):
                    fitted[param] = {}
                    unfit.append((group, param))

        def make(group: dict[str, Any], param: Tensor) -> Buffers:
            if not (own := fitted[param]):
                return self._new_buffers(group, param)
            return {
                name: own[name].to(param.device, dtype) for name, dtype in self._buffer_dtypes(group, param).items()
            }

        return fitted | self._placed(unfit, make) if unfit else fitted

    def _placed(
        self, params: list[tuple[dict[str, Any], Tensor]], make: Callable[[dict[str, Any], Tensor], Buffers]
    ) -> dict[Tensor, Buffers]:
        """Make buffers for parameters, given with their groups. Under `offload_state`, each leaves the GPU at once."""
        dtypes = ((param, dtype) for group, param in params for dtype in self._buffer_dtypes(group, param).values())
        with layers.outside_inference_mode():
            place = self._passes.placing(dtypes)
            return {param: {name: place(t) for name, t in make(group, param).items()} for group, param in params}

    def _is_training(self) -> bool:
        return all(group.get("train_mode", True) for group in self.param_groups)

    def _refuse_on_slow_weights(self, method: str) -> None:
        if self._showing_slow_weights:
            raise RuntimeError(f"{method}() cannot run inside slow_weights(), which restores the weights when it ends")

    def _make_state_dict(self) -> StateDict:
        progress = Progress(self.sync_rate, self.sync_period, self._steps, self._steps_since_sync)
        fitted = self._fitted_buffers(start_new=False).items()
        buffers = {param: {name: own[name] for name in self._buffer_dtypes({}, param)} for param, own in fitted}
        return _checkpoint.merge(
            self, self.base_optimizer.state_dict(), self._kind, progress, layers.all_for_saving(buffers)
        )

    def _take_state_dict(self, state_dict: StateDict) -> None:
        self._refuse_on_slow_weights("load_state_dict")
        buffers: dict[Tensor, Buffers]
        if "base_state_dict" in state_dict:
            # Holocron's layout, which has neither slow weights nor a count.
            base, buffers = state_dict["base_state_dict"], {}
            progress = Progress(self.sync_rate, self.sync_period, 0, 0)
        else:
            base, progress, saved = _checkpoint.split(self, state_dict, self._kind)
            tracked = [(group, param) for group in self.param_groups for param in group["params"] if param in saved]
            buffers = self._placed(tracked, lambda g, p: _checkpoint.copies(saved[p], self._buffer_dtypes(g, p)))
        layers.hold_signals()
        layers.load_whole(self.base_optimizer, base)
        self.sync_rate, self.sync_period = progress.sync_rate, progress.sync_period
        self._steps, self._steps_since_sync = progress.steps, progress.steps_since_sync
        self._buffers, self._unmoved = buffers, ()
        self._mark_as_started()


def _is_zero(lr: Any) -> bool:
    return getattr(lr, "is_cpu", True) and bool(lr == 0)


def _is_trained(param: Tensor) -> bool:
    # A gradient may yet come from the closure, or be set by hand on a tensor that autograd does not follow.
    return (param.requires_grad or param.grad is not None) and not isinstance(param, UninitializedParameter)
