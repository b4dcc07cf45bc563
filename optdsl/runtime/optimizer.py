"""The class that every generated optimizer extends."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch._compile import _disable_dynamo

from optdsl.runtime import checkpoint
from optdsl.runtime.backends import Backends
from optdsl.runtime.base import OptimizerBase
from optdsl.runtime.description import Rule
from optdsl.runtime.display import ClassLatex
from optdsl.runtime.engine import Engine, GradientPolicy
from optdsl.runtime.explain import explain
from optdsl.runtime.functional import Functional
from optdsl.runtime.one_by_one import OneByOne
from optdsl.runtime.options import GROUP_DEFAULTS, Options, check_max_grad_norm
from optdsl.runtime.roster import Assignment, check_groups

Params = Iterable[torch.Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, torch.Tensor]]


class RuleOptimizer(OptimizerBase):
    _rule: ClassVar[Rule]
    _repr_latex_ = ClassLatex()

    backends_used: set[str]
    """The back ends that the last step ran."""
    max_grad_norm: float | None
    grad_norm: torch.Tensor | None
    """With `max_grad_norm`, the norm of all gradients before the last step clipped them."""

    def __init__(self, params: Params, hyperparameters: dict[str, Any], /, **options: Any) -> None:
        rule = self._rule
        self.max_grad_norm = options.pop("max_grad_norm", None)
        check_max_grad_norm(self.max_grad_norm)
        defaults = dict(hyperparameters)
        defaults |= {name: options.pop(name, value) for name, value in GROUP_DEFAULTS.items() if name not in defaults}
        self._options = Options(**options)
        self._start_afresh()
        check_groups(rule, [{**defaults, "params": []}])
        super().__init__(params, defaults)

    def _start_afresh(self) -> None:
        self._backends = backends = Backends(self._options)
        self._one_by_one: OneByOne | None = None  # while `step_in_backward` is installed
        self._engines = {m.name: Engine(self._rule, m, self._options, backends) for m in self._rule.methods}
        self._last_step: list[Assignment] = []
        self._gradient_factor: torch.Tensor | float | None = None
        self.backends_used = set()
        self.grad_norm = None
        if self._options.fused:  # GradScaler then leaves unscaling and skipping to the step
            self._step_supports_amp_scaling = True

    @classmethod
    def functional(cls, **hyperparameters: Any) -> Functional:
        """The rule as a pure function of tensors and state, which autograd passes through."""
        return Functional.of(cls, hyperparameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        rule, given = self._rule, dict(param_group) if isinstance(param_group, dict) else None
        if isinstance(param_group, dict):
            param_group["params"] = _listed_once(rule, param_group["params"])
        count = len(self.param_groups)
        try:
            super().add_param_group(param_group)
            param_group.update(checkpoint.own_group_keys(rule, self.param_groups[:count]))
            check_groups(rule, self.param_groups, count)
        except Exception:
            del self.param_groups[count:]
            if given is not None:
                param_group.clear()
                param_group.update(given)
            raise
        self._warn_of_misplaced_options(param_group)
        if self._one_by_one:
            self._one_by_one.on_new_parameters()

    def _warn_of_misplaced_options(self, group: dict[str, Any]) -> None:
        """ZeRO copies the constructor's arguments into each group, so only another value is a mistake."""
        own = {"max_grad_norm": self.max_grad_norm, "backend": self._options.backend}
        for name in own.keys() & group.keys() - self._rule.hyperparameters.keys():
            if group[name] != own[name]:
                warnings.warn(
                    f"{self._rule.name}: {name}={group[name]!r} has no effect in a parameter group; "
                    "pass it to the constructor",
                    stacklevel=3,
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def _require_train_mode(self) -> None:
        if self._rule.has_modes and not self.param_groups[0]["train_mode"]:
            raise RuntimeError(f"{self._rule.name} is in eval mode: call optimizer.train() before a step")

    # The kernels are already fused, and Dynamo cannot follow a table of pointers.
    @_disable_dynamo
    def _step(self) -> None:
        self._require_train_mode()
        check_max_grad_norm(self.max_grad_norm)
        policy = GradientPolicy(found_inf=getattr(self, "found_inf", None), max_norm=self.max_grad_norm)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            policy.factor = scale.double().reciprocal().reshape(())
        if self._gradient_factor is not None:
            policy.factor = policy.factor * self._gradient_factor
        with torch.no_grad():
            schedule = self._engines["step"].run(self.param_groups, self.state, policy)
        self.grad_norm = policy.norm
        self.backends_used = set(schedule.backends) if schedule else set()
        self._last_step = [bucket.assignment for bucket in schedule.buckets] if schedule else []
        if early := self._one_by_one:
            self.backends_used |= early.backends_used
            self._last_step[:0] = early.assignments
            early.end_step()
            if schedule and schedule.buckets:  # these had no hook, as a lazy module's have none at first
                early.on_new_parameters()

    def _check_step(self) -> None:
        """Raise what a step would, for a caller that has other optimizers to step first."""
        self._require_train_mode()
        with torch.no_grad():
            self._engines["step"].check(self.param_groups, self.state)

    def _step_one(self, param: torch.Tensor) -> bool:
        """Returns whether `param` is still one of the optimizer's."""
        assert self._one_by_one
        self._require_train_mode()
        with torch.no_grad():
            has_stepped = self._one_by_one.step(param, self.param_groups, self.state)
        self.backends_used = self._one_by_one.backends_used
        return has_stepped

    @_disable_dynamo
    def _gradient_squares(self) -> torch.Tensor:
        """The sum of squares of all gradients, on all ranks."""
        policy = GradientPolicy(measure_only=True)
        with torch.no_grad():
            self._engines["step"].run(self.param_groups, self.state, policy)
        assert policy.norm is not None
        return policy.norm.square()

    @_disable_dynamo
    def _run_method(self, name: str) -> None:
        mode = {"train": True, "eval": False}.get(name) if self._rule.has_modes else None
        if mode is not None and self.param_groups[0]["train_mode"] == mode:
            return
        policy = GradientPolicy()
        with torch.no_grad():
            self._engines[name].run(self.param_groups, self.state, policy)
        for group in self.param_groups if mode is not None else ():
            group["train_mode"] = mode

    def explain(self) -> str:
        """Which parameters run on which back end, why, and the bytes that they take."""
        last_step = (self._one_by_one.assignments if self._one_by_one else []) or self._last_step
        with torch.no_grad():
            return explain(self._rule, self._engines["step"], self.param_groups, self.state, last_step)

    def state_dict(self) -> dict[str, Any]:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = checkpoint.save(self._rule, self.param_groups, self.state)
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = result if (result := after(self, saved)) is not None else saved
        return saved

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = result if (result := before(self, state_dict)) is not None else state_dict
        checkpoint.load(self._rule, state_dict, self.param_groups, self.state)
        for engine in self._engines.values():
            engine.forget()
        if self._one_by_one:
            self._one_by_one.forget()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_options": self._options, "max_grad_norm": self.max_grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "differentiable" not in self._rule.hyperparameters:
            del self.defaults["differentiable"]  # torch adds it, and it would reach every later group
        self._start_afresh()


def _listed_once(rule: Rule, params: Any) -> Any:
    """torch only warns of a parameter that one group lists twice."""
    if isinstance(params, torch.Tensor | set):
        return params
    listed, seen = list(params), set()
    for position, item in enumerate(listed):
        name, param = item if isinstance(item, tuple) else (position, item)
        if id(param) in seen:
            raise ValueError(f"{rule.name}: parameter {name!r} of a group is listed twice")
        seen.add(id(param))
    return listed
