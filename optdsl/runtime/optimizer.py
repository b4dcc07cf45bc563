"""The class that every generated optimizer extends."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, ClassVar

import torch

from optdsl.interface import SEED, WITHOUT_GRADIENT
from optdsl.runtime import seeds, torch_private
from optdsl.runtime.base import AtomicOptimizer, StateDict
from optdsl.runtime.checkpoint import loading, saving
from optdsl.runtime.commit import Integrity
from optdsl.runtime.distributed.engine_guard import blaming_flattening
from optdsl.runtime.functional import Functional
from optdsl.runtime.options import Options, check_max_grad_norm, take_group_defaults
from optdsl.runtime.params import host_memory
from optdsl.runtime.params.describe import check_groups, check_last_group
from optdsl.runtime.params.hazards import StorageWarning
from optdsl.runtime.rule import group_keys, keywords
from optdsl.runtime.rule.description import Rule
from optdsl.runtime.rule.display import ClassLatex
from optdsl.runtime.step.awaited import AwaitedCalls
from optdsl.runtime.step.backend_choice import BackendChooser
from optdsl.runtime.step.bucketing import Bucket
from optdsl.runtime.step.explain import explain
from optdsl.runtime.step.idle import IdleSteps
from optdsl.runtime.step.per_parameter import PerParameter
from optdsl.runtime.step.sharing import share_state
from optdsl.runtime.step.sparse import make_stepper
from optdsl.runtime.step.stepper import GradientPolicy, OpenStep
from optdsl.runtime.step.supplies import Supplies

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]


class RuleOptimizer(AtomicOptimizer):
    """An optimizer that runs the rule in `_rule`. It has torch's interface, and leaves the work to its steppers."""

    _rule: ClassVar[Rule]
    _repr_latex_ = ClassLatex()

    backends_used: set[str]
    """The back ends that the last step ran."""
    max_grad_norm: float | None
    grad_norm: torch.Tensor | None
    """With `max_grad_norm`, the norm of all gradients before the last step clipped them."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        keywords.guard_constructor(cls)
        if cls.__module__.startswith("optdsl_generated."):  # pickles and configurations then name the public module
            cls.__module__ = "optdsl.optim"

    def __init__(self, params: Params, hyperparameters: dict[str, Any], /, **options: Any) -> None:
        rule = self._rule
        self.max_grad_norm = options.pop("max_grad_norm", None)
        check_max_grad_norm(self.max_grad_norm)
        unset = {name for name in rule.followed.stored_if_set if hyperparameters[name] is False}
        defaults = take_group_defaults({k: v for k, v in hyperparameters.items() if k not in unset}, options)
        if lacks_seed := rule.lacks_seed(defaults):
            defaults[SEED] = seeds.UNCHOSEN
        self._options = Options(**options)
        self._start_afresh()
        check_groups(rule, [{**defaults, "params": []}])
        super().__init__(params, defaults)
        if lacks_seed:
            seed = seeds.default_seed(self.param_groups)
            for group in (self.defaults, *self.param_groups):
                group[SEED] = seed if group[SEED] == seeds.UNCHOSEN else group[SEED]

    def _start_afresh(self) -> None:
        """Set up every attribute that a pickle leaves out."""
        rule, group = self._rule, self._options.process_group
        self._integrity = Integrity(rule.name)
        self._chooser = BackendChooser(self._options)
        self._storage_warning = warning = StorageWarning()
        self._steppers = {m.name: make_stepper(rule, m, self._chooser, group, warning=warning) for m in rule.methods}
        self._supplies = Supplies(rule)
        for name, stepper in self._steppers.items():
            stepper.supplies = self._supplies if rule.by_name[name].loss_key or rule.given_states else None
        self._per_parameter: PerParameter | None = None  # while `step_in_backward` is installed
        idle = rule.by_name.get(WITHOUT_GRADIENT)
        self._idle_steps = IdleSteps(self._steppers[idle.name], idle) if idle else None
        self._awaited = AwaitedCalls(rule)
        self._last_step: list[Bucket] = []
        self._step_ahead: OpenStep | None = None  # see `layers.open_ahead`
        self._trusts_step_ahead = False  # if not, the step is opened again at its turn
        self._gradient_factor: torch.Tensor | float | None = None  # from a layer that clips for several optimizers
        self.backends_used = set()
        self.grad_norm = None
        if self._options.fused:  # GradScaler then leaves unscaling and skipping to the step
            torch_private.claim_amp_scaling(self)

    @classmethod
    def functional(cls, **hyperparameters: Any) -> Functional:
        """The rule as a pure function of tensors and state, which autograd passes through."""
        return Functional.of(cls, hyperparameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        rule, given = self._rule, dict(param_group) if isinstance(param_group, dict) else None
        count = len(self.param_groups)
        try:
            super().add_param_group(param_group)
            param_group.update(loading.own_group_keys(rule, self.param_groups[:count]))
            with blaming_flattening(rule, self.param_groups[count:]):
                check_last_group(rule, self.param_groups)
            group_keys.check_last(rule, self.param_groups)
            self._refuse_misplaced_options(param_group)
        except BaseException:
            del self.param_groups[count:]
            if given is not None:
                param_group.clear()
                param_group.update(given)
            raise
        if self._per_parameter:
            self._per_parameter.on_new_parameters()

    def _refuse_misplaced_options(self, group: dict[str, Any]) -> None:
        """Refuse a whole optimizer's option in a group. ZeRO copies the constructor's value there, which is fine."""
        own = {
            name: getattr(self._options, name)
            for name in ("backend", "use_triton", "process_group", "replica_group", "offload_state")
        }
        for name, value in (own | {"max_grad_norm": self.max_grad_norm}).items():
            if name not in self._rule.group_keys and group.get(name) not in (None, value):
                raise ValueError(
                    f"{self._rule.name}: {name}={group[name]!r} is in a parameter group, but holds for a whole "
                    "optimizer: pass it to the constructor, or give that group an optimizer of its own in Combined"
                )

    @keywords.closure_only
    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        """Update the parameters once, and return what `closure` returned, or without one `loss`.

        A rule that `takes_loss` gets `loss`, or else the closure's result. Other rules ignore it.
        """
        result = loss
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        self._step(result if loss is None else loss)
        return result

    @property
    def takes_loss(self) -> bool:
        """Whether a step needs the loss."""
        return self._rule.step.loss_key is not None

    @torch_private.disable_dynamo
    def give(self, param: torch.Tensor, /, **values: Any) -> None:
        """Set the parameter's Given state, from its next step on. The values are copied."""
        self._supplies.give(self.param_groups, param, values)

    # The kernels are already fused, and Dynamo cannot follow a table of pointers.
    @torch_private.disable_dynamo
    def _step(self, loss: Any) -> None:
        self._integrity.change(functools.partial(self._open_and_take, loss), no_grad=True)

    def _open_step(self, policy: GradientPolicy) -> OpenStep:
        if self._step_ahead:
            self._close_step_ahead()  # the step takes the same memory again before anything else can
        self._check_step()
        step = self._steppers["step"].open(self.param_groups, self.state, policy)
        if self._idle_steps:
            in_backward = self._per_parameter.stepped.values() if self._per_parameter else ()
            self._idle_steps.open(
                self.param_groups, self.state, [*step.bound.buckets, *chain(*in_backward)], policy.skip
            )
        return step

    def _check_step(self) -> None:
        self._require_train_mode()
        check_max_grad_norm(self.max_grad_norm)
        for group in self.param_groups:
            if "max_grad_norm" in group:  # it may have been assigned like `lr`
                self._refuse_misplaced_options(group)
        if self._awaited.methods:
            self._awaited.check(self.state)

    def _close_step_ahead(self) -> None:
        if step := self._step_ahead:
            self._step_ahead, self._trusts_step_ahead = None, False
            self._steppers["step"].close(step)
        if self._idle_steps:
            self._idle_steps.close()

    def _policy(self, loss: Any) -> GradientPolicy:
        factor = 1.0 if self._gradient_factor is None else self._gradient_factor
        if (scale := getattr(self, "grad_scale", None)) is not None:
            factor = scale.double().reciprocal().reshape(()) * factor
        return GradientPolicy(factor, self.max_grad_norm, getattr(self, "found_inf", None), loss)

    def _open_and_take(self, loss: Any) -> None:
        policy = self._policy(loss)
        step = self._step_ahead if self._step_ahead and self._trusts_step_ahead else self._open_step(policy)
        self._step_ahead, self._trusts_step_ahead = None, False
        self._last_step, backends, self.grad_norm = self._steppers["step"].take(step, policy)
        self._awaited.steps += 1
        self.backends_used = set(backends)
        if in_backward := self._per_parameter:
            self.backends_used |= in_backward.backends_used
            in_backward.end_step()
            if self._last_step:  # some parameters had no hook, as a lazy module's have none at first
                in_backward.on_new_parameters()
        if self._idle_steps:
            self._idle_steps.take(self.state, policy.skip)

    def _require_train_mode(self) -> None:
        if self._rule.has_modes and not self.param_groups[0]["train_mode"]:
            raise RuntimeError(f"{self._rule.name} is in eval mode: call optimizer.train() before a step")

    @torch_private.disable_dynamo
    def _run_method(self, name: str) -> None:
        """What a generated class's further methods call."""
        mode = {"train": True, "eval": False}.get(name) if self._rule.has_modes else None

        def run() -> None:
            if mode is None or self.param_groups[0]["train_mode"] != mode:
                buckets, *_ = self._steppers[name].run(self.param_groups, self.state)
                if buckets:  # without gradients it has done nothing
                    self._awaited.methods.pop(name, None)
                for group in self.param_groups if mode is not None else ():
                    group["train_mode"] = mode

        self._integrity.change(run, no_grad=True)

    def explain(self) -> str:
        """Which parameters run on which back end, why, and the bytes that they take."""
        last_step = (self._per_parameter.buckets() if self._per_parameter else []) + self._last_step
        with torch.no_grad():
            return explain(self._rule, self._steppers["step"], self.param_groups, self.state, last_step)

    def share_memory(self) -> None:
        """Make the state, and move it to shared memory, so that processes which are started next all update it."""
        self._integrity.change(lambda: share_state(self._rule, self.param_groups, self.state))

    def _make_state_dict(self) -> StateDict:
        return saving.save(self._rule, self.param_groups, self.state, self._options.replica_group)

    def _take_state_dict(self, state_dict: StateDict) -> None:
        options = {"max_grad_norm": self.max_grad_norm, "offload_state": self._options.offload_state}
        options["replica_group"] = self._options.replica_group
        loading.load(self._rule, state_dict, self.param_groups, self.state, options=options, release=self._forget)

    def _forget(self) -> None:
        self._close_step_ahead()
        for stepper in self._steppers.values():
            stepper.forget()
        if self._per_parameter:
            self._per_parameter.forget()

    def __getstate__(self) -> dict[str, Any]:
        self._integrity.require()
        state = {**super().__getstate__(), "_options": self._options, "max_grad_norm": self.max_grad_norm}
        if self._options.offload_state:
            state["state"] = defaultdict(dict, host_memory.all_for_saving(self.state))
        state |= {"_waiting": self._supplies.waiting} if self._supplies.waiting else {}
        return state | {"_chunks_settled": self._storage_warning.chunks_settled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "differentiable" not in self._rule.hyperparameters:
            del self.defaults["differentiable"]  # torch adds it, and it would reach every later group
        self._start_afresh()
        self._storage_warning.chunks_settled = vars(self).pop("_chunks_settled", 0)
        self._supplies.waiting = dict(vars(self).pop("_waiting", {}))
