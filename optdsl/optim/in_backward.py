"""Updates each parameter as soon as the backward pass has its gradient, and frees that gradient."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from optdsl.optim._backward_hazards import averaging_wrapper, clipping_setting, loss_is_scaled, running_losses
from optdsl.optim.combined import Combined
from optdsl.optim.wrapper._delegate import Delegate, parts_of
from optdsl.optim.wrapper.sam import SAM
from optdsl.runtime.layers import (
    ParameterSteps,
    RuleOptimizer,
    is_dormant,
    parameters_of,
    sharing_memory,
    torch_private,
)


def step_in_backward(optimizer: Optimizer) -> "StepInBackward":
    """From now on `backward()` updates each parameter when its gradient is ready, and frees the gradient.

    The weights are those of the ordinary step, bit for bit, and the gradients never all exist at once.
    Keep `optimizer.step()` and `scheduler.step()` in the loop, and run all but the last backward pass of a step
    inside `paused()`. It lasts until `remove()`, or for as long as the optimizer or the handle is alive.

    Args:
        optimizer: a generated optimizer, or `Combined`, `Lookahead` or `Scout` of such.

    Raises:
        TypeError: for any other optimizer.
        ValueError: for what needs all gradients at once (`max_grad_norm`, whole-model sums, shared state),
            for DDP, and if it is installed already.
        RuntimeError: from `backward()`, before it moves a weight: for `GradScaler`, a trainer that clips, a second
            pass before `optimizer.step()`, and for those above if they come later.

    Example:
        >>> from optdsl.optim import SGD
        >>> w = torch.ones(2, requires_grad=True)
        >>> handle = step_in_backward(SGD([w], lr=0.5))
        >>> w.sum().backward()
        >>> w.detach(), w.grad
        (tensor([0.5000, 0.5000]), None)
    """
    return StepInBackward(optimizer)


class StepInBackward:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._hooks = _Hooks(optimizer)

    def remove(self) -> None:
        """Go back to ordinary steps."""
        self._hooks.remove()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block gradients accumulate as usual. The next backward pass outside it steps with their sum."""
        self._hooks.pauses += 1
        try:
            yield
        finally:
            self._hooks.pauses -= 1


class _Hook:
    """The hook on one parameter, which autograd calls when the gradient is complete."""

    def __init__(self, hooks: "_Hooks") -> None:
        self.hooks = weakref.ref(hooks)

    def __call__(self, param: Tensor) -> None:
        if (hooks := self.hooks()) is not None:
            hooks.step(param)


class _Hooks:
    """All hooks of one optimizer. The optimizer owns this object, which refers back only weakly, to avoid a cycle."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.pauses = 0
        self._optimizer = weakref.ref(optimizer)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._pass: int | None = None  # autograd's number for the last one that was checked
        self._seen: set[int] = set()  # the parameters that this step has updated
        self._losses: list[weakref.ref[Tensor]] = []  # those of the pass that began this step
        self._handles: dict[int, tuple[Tensor, int, RemovableHandle]] = {}  # with the address of the C++ tensor
        self._owners: weakref.WeakSet[RuleOptimizer] = weakref.WeakSet()
        self._owner_of: dict[int, weakref.ref[RuleOptimizer]] = {}
        if (reason := _obstacle(optimizer) or self._overlap(optimizer)) is not None:
            raise ValueError(f"step_in_backward: {reason}")
        weakref.finalize(optimizer, _remove_all, weakref.ref(self))
        try:
            self.cover()
        except BaseException:
            self.remove()
            raise

    def _overlap(self, optimizer: Optimizer) -> str | None:
        params = list(filterfalse(is_dormant, parameters_of(optimizer)))
        hooks = (hook for param in params for hook in torch_private.gradient_hooks(param))
        is_hooked = any(isinstance(hook, _Hook) and hook.hooks() is not None for hook in hooks)
        if is_hooked or any(ParameterSteps(owner).is_on for owner in _owners(optimizer)):
            return "it is already installed for these parameters; call remove() on the earlier handle first"
        if sharing_memory((param, True) for param in params):
            return "two parameters share memory, so one would move before the other's gradient is ready"
        return None

    def cover(self) -> None:
        """Give each of the optimizer's parameters a hook, and no other tensor."""
        if (optimizer := self._optimizer()) is None:
            return
        former, self._handles, self._owner_of = self._handles, {}, {}
        for owner in _owners(optimizer):  # a load may have replaced one, or moved parameters between them
            if owner not in self._owners:
                ParameterSteps(owner).turn_on(self.cover)
                self._owners.add(owner)
            ParameterSteps(owner).follow_groups()
            for param in filterfalse(is_dormant, parameters_of(owner)):
                kept = former.pop(id(param), None)
                address = torch_private.implementation_of(param)
                _, former_address, handle = kept or (param, address, _attach(param, _Hook(self)))
                if former_address != address:  # `swap_tensors` has left the hooks where autograd does not look
                    torch_private.reconnect_gradient_hooks(param)
                self._handles[id(param)], self._owner_of[id(param)] = (param, address, handle), weakref.ref(owner)
        for *_, handle in former.values():
            handle.remove()

    def remove(self) -> None:
        for *_, handle in self._handles.values():
            handle.remove()
        self._handles = {}
        for owner in self._owners:
            ParameterSteps(owner).turn_off()
        self._owners.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, param: Tensor) -> None:
        if param.grad is None or (optimizer := self._optimizer()) is None:
            return
        with self._lock:
            # FSDP2 may call from outside any pass, where the number never changes.
            this_pass = torch_private.backward_pass_id()
            is_new = this_pass != self._pass or id(param) in self._seen
            if is_new or self.pauses or this_pass < 0:
                self._require_one_pass(optimizer, param)
            if self.pauses:
                return
            if is_new:
                self._begin_pass(optimizer)
                self._pass = this_pass
            self._seen.add(id(param))
            if (reference := self._owner_of.get(id(param))) and (owner := reference()) is not None:
                ParameterSteps(owner).step(param)

    def _require_one_pass(self, optimizer: Optimizer, param: Tensor) -> None:
        """Refuse a gradient that would make two updates of one step."""
        if not any(ParameterSteps(owner).has_stepped for owner in _owners(optimizer) if owner.param_groups):
            self._seen, self._losses = set(), [] if self.pauses else list(map(weakref.ref, running_losses()))
            return
        # Reentrant checkpointing runs passes within a pass. They have other numbers, but its loss is still running.
        losses = running_losses()
        is_same_loss = any(earlier() is loss for earlier in self._losses for loss in losses)
        if not self.pauses and id(param) not in self._seen and (is_same_loss or not (losses and self._losses)):
            return
        reason = (
            "a second backward pass has come before optimizer.step(), and the first has already updated the weights. "
            "To accumulate gradients, run every pass but the last inside `with handle.paused():`, where `handle` is "
            "what step_in_backward returned; a trainer's own accumulation does not. Otherwise call optimizer.step() "
            "after each pass"
        )
        if is_same_loss:
            reason += (
                ". One pass gives a gradient in parts if checkpoint(use_reentrant=True) holds only some uses of a "
                "parameter: write use_reentrant=False"
            )
        raise RuntimeError(f"step_in_backward: {reason}")

    def _begin_pass(self, optimizer: Optimizer) -> None:
        reason = _obstacle(optimizer)
        if torch.is_grad_enabled():
            reason = "backward(create_graph=True) needs the weights to stay as they are; run it inside paused()"
        elif loss_is_scaled():
            reason = (
                "a GradScaler is in use, which must see every gradient before any parameter moves, to skip a step "
                "that overflowed. Train in bfloat16 without one, and delete any that is left over"
            )
        elif setting := clipping_setting():
            reason = (
                "the trainer is set to clip gradients, which are used and freed before it could. "
                f"Write {setting}. The modifier AdaptiveClip clips each parameter by itself"
            )
        if reason is not None:
            raise RuntimeError(f"step_in_backward: {reason}")
        self.cover()
        for part in parts_of(optimizer):
            torch_private.mark_as_stepped(part)
            if isinstance(part, Delegate):
                part._before_backward()


def _remove_all(reference: "weakref.ref[_Hooks]") -> None:
    if (hooks := reference()) is not None:
        hooks.remove()


def _attach(param: Tensor, hook: _Hook) -> RemovableHandle:
    """Register the hook, also on a frozen parameter, which torch refuses and which may yet be thawed."""
    requires_grad = param.requires_grad
    try:
        handle: RemovableHandle = param.requires_grad_().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    finally:
        param.requires_grad_(requires_grad)
    return handle


def _owners(optimizer: Optimizer) -> list[RuleOptimizer]:
    return [part for part in parts_of(optimizer) if isinstance(part, RuleOptimizer)]


def _obstacle(optimizer: Optimizer) -> str | None:
    """Why the parameters cannot be stepped one at a time, if they cannot."""
    for part in parts_of(optimizer):
        name = type(part).__name__
        if not isinstance(part, RuleOptimizer | Delegate):
            raise TypeError(
                f"step_in_backward: {type(part).__module__}.{name} cannot step one parameter at a time; "
                "it takes optdsl's optimizers, alone or in Combined, Lookahead or Scout"
            )
        if isinstance(part, SAM):
            return f"{name} needs two gradients for each step"
        if isinstance(part, RuleOptimizer | Combined) and part.max_grad_norm is not None:
            return f"{name} has max_grad_norm, and that norm is not known until the last gradient is ready"
        if isinstance(part, RuleOptimizer) and (reason := ParameterSteps(part).obstacle()):
            return f"{name} {reason}"
    if wrapper := averaging_wrapper(set(map(id, parameters_of(optimizer)))):
        return f"{wrapper} averages gradients after the step would have used them; `fully_shard` (FSDP2) works"
    return None
