"""All that the hand-written layers in `optdsl.optim` may use of the runtime.

A function that takes an optimizer takes the one that reads the gradients, inside any wrappers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from optdsl.runtime import torch_private
from optdsl.runtime.backend import capture
from optdsl.runtime.backend.stages import ONE_PROCESS
from optdsl.runtime.base import AtomicOptimizer, Regrouped, StateDict, hooks_of
from optdsl.runtime.checkpoint import loading
from optdsl.runtime.checkpoint.foreign import SavedParameter, load_whole, match, prepare_undo
from optdsl.runtime.checkpoint.outline import TAG
from optdsl.runtime.commit import Integrity, apart, begin_storing, hold_signals, outside_inference_mode
from optdsl.runtime.distributed.engine_guard import CLIPPING, EngineGuard
from optdsl.runtime.distributed.engines import drop_copies_of_weights
from optdsl.runtime.distributed.gradients import gradient_squares
from optdsl.runtime.distributed.instances import Instances
from optdsl.runtime.distributed.needs import Needs
from optdsl.runtime.optimizer import RuleOptimizer
from optdsl.runtime.options import Options
from optdsl.runtime.params import dtensor
from optdsl.runtime.params.describe import check_groups
from optdsl.runtime.params.host_memory import all_for_saving
from optdsl.runtime.params.member import is_dormant
from optdsl.runtime.params.strides import refuse_common_elements, sharing_memory
from optdsl.runtime.rule.keywords import closure_only
from optdsl.runtime.rule.near_misses import nearest
from optdsl.runtime.step.passes import Buffers, Passes, buffer_dtype, copy_weights
from optdsl.runtime.step.per_parameter import PerParameter
from optdsl.runtime.step.stepper import ONLY_MEASURING, clipping_factor
from optdsl.runtime.step.traits import Traits, find_traits

__all__ = [
    "CLIPPING",
    "TAG",
    "AtomicOptimizer",
    "Buffers",
    "EngineGuard",
    "Instances",
    "Integrity",
    "Needs",
    "ParameterSteps",
    "Passes",
    "RuleOptimizer",
    "SavedParameter",
    "StateDict",
    "Traits",
    "all_for_saving",
    "allow_regrouping",
    "apart",
    "begin_storing",
    "buffer_dtype",
    "capture",
    "check_ahead",
    "clipping_factor",
    "close_ahead",
    "closure_only",
    "copy_weights",
    "engine_guard",
    "further_methods",
    "gradient_norm",
    "has_only_zero_gradients",
    "has_plain_step",
    "hold_signals",
    "hooks_of",
    "is_dormant",
    "load_whole",
    "make_passes",
    "match",
    "nearest",
    "open_ahead",
    "open_for_norm",
    "outside_inference_mode",
    "overwrite",
    "parameters_of",
    "prepare_undo",
    "refuse_common_elements",
    "scaled_gradients",
    "settle_chunks",
    "sharing_memory",
    "torch_private",
    "traits",
]


def allow_regrouping(optimizer: AtomicOptimizer, regrouped: Regrouped) -> None:
    """Let each load run within `regrouped(optimizer, saved)`, which may give the optimizer the checkpoint's groups."""
    optimizer._regrouped = regrouped


def check_ahead(optimizer: Optimizer, saved: StateDict) -> bool:
    """Raise if it is known that `optimizer` would refuse `saved`. Returns whether it is known not to."""
    if not isinstance(optimizer, RuleOptimizer) or type(optimizer).load_state_dict is not RuleOptimizer.load_state_dict:
        return False
    if hooks_of(optimizer.register_load_state_dict_pre_hook) or hooks_of(optimizer.register_load_state_dict_post_hook):
        return False
    loading.check(optimizer._rule, saved, optimizer.param_groups, {"max_grad_norm": optimizer.max_grad_norm})
    return True


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def overwrite(values: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Put values in parameters, so that the next forward pass uses them."""
    for param, value in values.items():
        param.copy_(value)
    drop_copies_of_weights(any(map(dtensor.is_sharded, values)))


def traits(optimizer: RuleOptimizer) -> Traits:
    return find_traits(optimizer._rule, optimizer.defaults)


def further_methods(optimizer: Optimizer) -> dict[str, bool]:
    """A generated optimizer's further methods, each with whether a training loop must call it from time to time."""
    rule = optimizer._rule if isinstance(optimizer, RuleOptimizer) else None
    return {each.name: each.name in dict(rule.followed.needs_calls) for each in rule.methods[1:]} if rule else {}


def settle_chunks(optimizer: RuleOptimizer) -> RuleOptimizer:
    """Say that its present parameters are whole on purpose where they have no `chunks`, so that none is refused.

    `chunks=1` says the same, but a flattened distributed checkpoint fails on a group's key that is not saved.
    """
    optimizer._storage_warning.chunks_settled = len(parameters_of(optimizer))
    return optimizer


@torch.no_grad()
def open_ahead(
    optimizer: RuleOptimizer, loss: Any = None, *, is_undisturbed: bool = False, for_norm: bool = False
) -> None:
    """Before other optimizers step, raise what this one would, and hold the memory that its step needs.

    With `is_undisturbed` the caller vouches that only plain steps run until then, so this one need not check again.
    With `for_norm` it is going to ask for the `gradient_norm`.
    """
    optimizer._integrity.require()
    stepper, groups = optimizer._steppers["step"], optimizer.param_groups
    if not groups:  # DeepSpeed hides them until their turn
        if optimizer.max_grad_norm is not None:
            stepper.guard.check_clipping(groups)
        stepper.guard.check_hidden_groups()
    elif (has_shards := stepper.has_shards(groups)) and not for_norm:
        optimizer._check_step()
        stepper.check_settings(groups, optimizer.state, loss)
    else:
        optimizer._step_ahead = step = optimizer._open_step(optimizer._policy(loss))
        # Every rank reopens a sharded step, since one of them may have a hook. A sparse step holds copies of rows,
        # and an earlier optimizer may be learning a tensor that is this one's `lr`.
        may_go_stale = has_shards or step.write_back or stepper.reader.has_mutable_values
        optimizer._trusts_step_ahead = is_undisturbed and not may_go_stale


@torch.no_grad()
def open_for_norm(optimizer: RuleOptimizer) -> None:
    """Only prepare for `gradient_norm`. The optimizer's hooks may yet set its mode, or supply what it needs."""
    optimizer._step_ahead = optimizer._steppers["step"].open(optimizer.param_groups, optimizer.state, ONLY_MEASURING)


def close_ahead(optimizer: RuleOptimizer) -> None:
    """Free what was held when it was opened ahead, if its step has not run."""
    optimizer._close_step_ahead()


def has_plain_step(optimizer: Optimizer) -> bool:
    """Whether it is a generated optimizer whose `step` has no hook, override or wrapper."""
    return isinstance(optimizer, RuleOptimizer) and optimizer._steps_only_by(RuleOptimizer.step)


def engine_guard(name: str, optimizers: Sequence[Optimizer]) -> EngineGuard:
    """The guard for a layer called `name`, which takes the `gradient_norm` of `optimizers`."""
    groups = (each._options.process_group if isinstance(each, RuleOptimizer) else None for each in optimizers)
    return EngineGuard(name, *groups)


def make_passes(rule_class: type[RuleOptimizer], wrapped: Sequence[Optimizer]) -> Passes:
    """The further methods of a built rule, on the back end that the first generated optimizer in `wrapped` asks for."""
    theirs = next((each._options for each in wrapped if isinstance(each, RuleOptimizer)), Options())
    use_triton = theirs.use_triton if theirs.backend == "auto" else theirs.backend == "triton" or None
    options = Options("eager" if theirs.backend == "eager" else "auto", use_triton, offload_state=theirs.offload_state)
    return Passes(rule_class._rule, options, depth=len(wrapped))


@torch.no_grad()
def gradient_norm(optimizers: Sequence[Optimizer]) -> torch.Tensor:
    """The 2-norm of all gradients, over all their shards. Generated optimizers must be opened ahead for it."""
    squares, others = [], []
    for each in optimizers:
        if isinstance(each, RuleOptimizer):
            assert each._step_ahead
            squares.append(each._step_ahead.bound.gradient_norm().square())
        else:
            others += parameters_of(each)
    # The sum is taken where its first term is. On an accelerator, the host need not wait for it.
    terms = sorted(squares + gradient_squares(others), key=lambda term: term.is_cpu)
    return torch.as_tensor(ONE_PROCESS.add_up([terms])[0], dtype=torch.float64).sqrt()


@torch.no_grad()
def has_only_zero_gradients(optimizer: Optimizer) -> bool:
    """Whether all gradients of any optimizer or layer are zero, over all shards. The host waits for the answer."""
    return not any(gradient_squares(parameters_of(optimizer)))


@contextmanager
def scaled_gradients(optimizer: Optimizer, factor: torch.Tensor) -> Iterator[None]:
    """Within the block, a step of `optimizer` sees its gradients times `factor`. None of them is written to."""
    if isinstance(optimizer, RuleOptimizer):  # its kernels scale as they load
        try:
            optimizer._gradient_factor = factor
            yield
        finally:
            optimizer._gradient_factor = None
        return
    # Any other optimizer gets scaled copies. On the CPU it costs nothing to see that it needs none.
    scale: Any = factor.item() if factor.is_cpu else factor
    params = [] if factor.is_cpu and scale == 1 else parameters_of(optimizer)
    originals = [(param, param.grad) for param in params if param.grad is not None]
    try:
        with torch.no_grad():
            for param, grad in originals:
                param.grad = grad * (scale if factor.is_cpu else scale.to(dtensor.local(grad).device))
        yield
    finally:
        for param, grad in originals:
            param.grad = grad


class ParameterSteps:
    """Stepping a generated optimizer one parameter at a time. This is a view: all state is in the optimizer."""

    def __init__(self, optimizer: RuleOptimizer) -> None:
        self._optimizer = optimizer

    @property
    def is_on(self) -> bool:
        return self._optimizer._per_parameter is not None

    @property
    def has_stepped(self) -> bool:
        """Whether a parameter has been updated since the last `optimizer.step()`."""
        return bool(self._optimizer._per_parameter and self._optimizer._per_parameter.stepped)

    def turn_on(self, on_new_parameters: Callable[[], None]) -> None:
        optimizer = self._optimizer
        optimizer._per_parameter = PerParameter(
            optimizer._rule, optimizer._chooser, optimizer._storage_warning, on_new_parameters
        )

    def turn_off(self) -> None:
        self._optimizer._per_parameter = None

    def follow_groups(self) -> None:
        assert self._optimizer._per_parameter
        self._optimizer._per_parameter.follow(self._optimizer.param_groups)

    def step(self, param: torch.Tensor) -> None:
        """Update `param` and free its gradient, as one change, if it is still one of the optimizer's."""
        optimizer, steps = self._optimizer, self._optimizer._per_parameter

        def step_and_free() -> None:
            assert steps
            optimizer._require_train_mode()
            if steps.step(param, optimizer.param_groups, optimizer.state):
                param.grad, optimizer.backends_used = None, steps.backends_used

        optimizer._integrity.change(step_and_free, no_grad=True)

    def obstacle(self) -> str | None:
        """Why the rule needs every gradient before any parameter moves, if it does."""
        rule = self._optimizer._rule
        if rule.shared_states:
            return "has state that all parameters share, which needs every gradient before any parameter moves"
        if rule.step.loss_key or rule.given_states:
            return "takes the loss or Given values, which only step() brings to it"
        members = check_groups(rule, self._optimizer.param_groups, assertions=False) if rule.step.totals else []
        if any(total.when(member.variant) for total in rule.step.totals for member in members):
            return "takes a sum over the whole model with these settings, which needs every gradient first"
        return None
