"""A rule as a pure function: tensors and state in, new tensors and state out."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optdsl.runtime import functional_state, layouts
from optdsl.runtime.description import Method, Rule, Values
from optdsl.runtime.eager.pure import pure_step
from optdsl.runtime.functional_state import IN_EVAL_MODE, State
from optdsl.runtime.hyperparameters import REQUIRED, Settings
from optdsl.runtime.members import Member
from optdsl.runtime.roster import check_groups, enlist


@dataclass(frozen=True)
class Functional:
    """Made by `Rule.functional(...)`. `tensor` is a tensor, or a list or dict of them; `grad` and `state` match it.

    A rule's further methods are here too, as `eval(tensor, state)` or `update_hessian(tensor, grad, state)`.
    """

    _optimizer: Any
    _settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, optimizer: Any, given: dict[str, Any]) -> "Functional":
        rule: Rule = optimizer._rule
        parameters = inspect.signature(optimizer).parameters
        if any(name not in parameters for name in rule.hyperparameters):  # a subclass with a constructor of its own
            return cls.of(next(base for base in optimizer.__mro__ if "_rule" in vars(base)), given)
        defaults = {name: parameters[name].default for name in rule.hyperparameters}
        settings = {name: REQUIRED if value is inspect.Parameter.empty else value for name, value in defaults.items()}
        settings.setdefault("maximize", False)
        for name in given.keys() - settings.keys():
            raise TypeError(f"{rule.name}.functional takes {', '.join(settings)}, not '{name}'")
        settings |= {name: _frozen(value) for name, value in given.items()}
        for name, value in settings.items():
            if value is REQUIRED and name != "lr":
                raise TypeError(f"{rule.name} needs a value for '{name}'")
        # The assertions may mention `lr`, so without one they wait for the first step.
        if settings.get("lr") is not REQUIRED:
            check_groups(rule, [{**settings, "params": []}])
        return cls(optimizer, tuple(item for item in settings.items() if item[1] is not REQUIRED))

    def step(self, lr: float | Tensor | None, tensor: Any, grad: Any, state: Any = None) -> tuple[Any, Any]:
        """Returns the new tensor and the new state. A `state` of None starts; an `lr` of None is the rule's own."""
        if lr is not None and "lr" not in self._rule.hyperparameters:
            raise ValueError(f"{self._rule.name} has no hyperparameter 'lr', so lr must be None, but lr={lr!r}")
        return self._call(self._rule.step, self._group(lr), tensor, grad, state)

    def clone(self) -> "Functional":
        return replace(self)

    def to_device(self, state: Any, device: torch.device | str) -> Any:
        """`state` on `device`. The count stays on the CPU, where reading it waits for nothing."""
        return functional_state.to_device(state, torch.device(device))

    def state_flatten(self, prefix: str, state: Any) -> dict[str, Tensor]:
        """`state` as detached, contiguous tensors, named `prefix.key`, or `prefix.name.key` for a list or dict."""
        return functional_state.flatten(prefix, state)

    def state_unflatten(self, prefix: str, flat: Mapping[str, Tensor], device: torch.device | str = "cpu") -> Any:
        """The state under `prefix`, or None. That of a list comes back as a dict by position, which `step` accepts."""
        values = Settings(self._rule, self._rule.step).refresh({"lr": 1.0} | self._group(None))
        return self.to_device(functional_state.unflatten(self._rule, values, prefix, flat), device)

    def __getattr__(self, name: str) -> Callable[..., tuple[Any, Any]]:
        if name.startswith("_") or (method := self._rule.by_name.get(name)) is None:
            raise AttributeError(f"the functional form has no attribute {name!r}")
        if method.takes_gradient:
            return lambda tensor, grad, state=None: self._call(method, self._group(None), tensor, grad, state)
        return lambda tensor, state: self._call(method, self._group(None), tensor, None, state)

    def __repr__(self) -> str:
        return f"{self._rule.name}.functional({', '.join(f'{name}={value!r}' for name, value in self._settings)})"

    @property
    def _rule(self) -> Rule:
        rule: Rule = self._optimizer._rule
        return rule

    def _group(self, lr: float | Tensor | None) -> dict[str, Any]:
        group = dict(self._settings) | ({} if lr is None else {"lr": lr})
        return {name: _in_float64(value) for name, value in group.items()}

    def _call(self, method: Method, group: dict[str, Any], tensor: Any, grad: Any, state: Any) -> tuple[Any, Any]:
        if isinstance(tensor, Tensor):
            (new,), (new_state,) = _apply(self._rule, method, group, [0], [tensor], [grad], [state])
            return new, new_state
        if not isinstance(tensor, Iterable):
            raise TypeError(f"tensor must be a tensor, or a list or dict of them, not {type(tensor).__name__}")
        named = dict(tensor.items() if isinstance(tensor, Mapping) else enumerate(tensor))
        keys = list(named)
        grads = _matched("grad", grad, tensor, keys) if method.takes_gradient else [None] * len(keys)
        states = [None] * len(keys) if state is None else _matched("state", state, tensor, keys)
        tensors, states = _apply(self._rule, method, group, keys, list(named.values()), grads, states)
        if isinstance(tensor, Mapping):
            return dict(zip(keys, tensors, strict=True)), dict(zip(keys, states, strict=True))
        return tensors, states


def _frozen(value: Any) -> Any:
    """A list or an array as a tuple, so that whoever gave it cannot change it later."""
    if hasattr(value, "tolist") and not isinstance(value, Tensor):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _in_float64(value: Any) -> Any:
    """What depends on hyperparameters alone is computed in float64, as the class computes it."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.device.type != "mps":
        return value.double()
    return tuple(map(_in_float64, value)) if isinstance(value, tuple) else value


def _matched(what: str, given: Any, tensors: Any, keys: list[Any]) -> list[Any]:
    """The entries of `given` in the order of the tensors' `keys`."""
    if isinstance(given, Mapping):
        # Flattening turns positions into text.
        entries, names = {str(key): value for key, value in given.items()}, list(map(str, keys))
        for name in (name for name in names if name not in entries):
            raise ValueError(f"{what} has no entry {name!r}; it needs one for each tensor, which may be None")
        for name in sorted(entries.keys() - set(names)):
            raise ValueError(f"{what} has an entry {name!r}, and there is no such tensor")
        return [entries[name] for name in names]
    if isinstance(tensors, Mapping) or not isinstance(given, Sequence) or len(given) != len(keys):
        kind = "dict" if isinstance(tensors, Mapping) else "list"
        raise ValueError(f"{what} must be a {kind} with one entry for each of the {len(keys)} tensors")
    return list(given)


def _apply(
    rule: Rule,
    method: Method,
    group: dict[str, Any],
    keys: list[Any],
    tensors: list[Any],
    grads: list[Any],
    states: list[Any],
) -> tuple[list[Tensor], list[State | None]]:
    """Run `method` on the tensors that take part. The others, and their state, come back as they are."""
    is_step, mode = method is rule.step, method.name if rule.has_modes else None
    if "lr" in rule.hyperparameters:
        group.setdefault("lr", REQUIRED if "lr" in method.questions else 1.0)
    values = Settings(rule, method, keep_tensors=True).refresh(group, assertions=True)
    # The driver runs a rule's first method.
    driven = rule if is_step else replace(rule, methods=(method,))
    group |= {"params": [_as_parameter(*each) for each in zip(keys, tensors, strict=True)], "param_names": keys}
    members = []
    for member, grad, state in zip(enlist(driven, method, [group], [values]), grads, states, strict=True):
        functional_state.check(member, state)
        in_eval = bool(state) and IN_EVAL_MODE in state
        if in_eval and is_step:
            raise RuntimeError(f"{rule.name}: the state of {member} is in eval mode: call train() before a step")
        is_in_that_mode = mode == ("eval" if in_eval else "train")
        if (grad is not None if method.takes_gradient else state) and not is_in_that_mode:
            members.append(member)

    results = _run(rule, method, values, members, grads, states)
    # Every tensor's state has a copy of the rule's Shared state, and those that sat this step out must keep up.
    shared = {name: results[0][1][name] for name in rule.shared_states} if results else {}
    new_tensors = list(tensors)
    new_states = [{**state, **{k: v.clone() for k, v in shared.items()}} if state else None for state in states]
    for member, (tensor, state) in zip(members, results, strict=True):
        if mode == "eval":
            state[IN_EVAL_MODE] = torch.tensor(True)
        elif mode == "train":
            del state[IN_EVAL_MODE]
        new_tensors[member.index], new_states[member.index] = tensor, state
    return new_tensors, new_states


def _run(
    rule: Rule, method: Method, values: Values, members: list[Member], grads: list[Any], states: list[Any]
) -> list[tuple[Tensor, State]]:
    if not members:
        return []
    shared = next(({name: state[name] for name in rule.shared_states} for state in states if state), {})
    if rule.shared_states and not shared and method is not rule.step:
        raise ValueError(f"{rule.name}: {method.name} needs the state of at least one step")
    gradients: list[Tensor] = []
    entering: list[State] = []
    for member in members:
        gradients.append(_gradient(member, grads[member.index]) if method.takes_gradient else member.param)
        state = dict(states[member.index] or {})
        if method is not rule.step:  # the driver counts, and only a step may
            state["step"] = state.get("step", 0) - 1
        entering.append({"step": 0} | state | shared if shared else state)
    with _GuardedProducts() if torch.is_grad_enabled() else nullcontext():
        return pure_step(members[0].rule, values, members, gradients, entering)


class _GuardedProducts(TorchFunctionMode):
    """No gradient passes through a product that is not finite.

    A rule may compute infinity on a side that it does not take. The gradient there is zero, and autograd would
    multiply that by the infinite factor and hand NaN to the other one.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not Tensor.mul or not result.requires_grad or not isinstance(args[1], Tensor):
            return result
        first, second = (factor.nan_to_num(0.0, 0.0, 0.0) for factor in args)
        return torch.where(result.isfinite(), first * second, result.detach())


def _as_parameter(key: Any, tensor: Any) -> Tensor:
    """A tensor that `enlist` accepts. It refuses repeated and expanded ones, which only an update in place must."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor {key!r} is a {type(tensor).__name__}; a list or dict must hold tensors only")
    if hasattr(tensor, "device_mesh"):
        raise ValueError(f"tensor {key!r} is a DTensor, which the functional form does not take: use full_tensor()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    return tensor.contiguous() if layouts.overlaps_itself(tensor) else tensor.view_as(tensor)


def _gradient(member: Member, grad: Any) -> Tensor:
    if not isinstance(grad, Tensor):
        fault = f"is a {type(grad).__name__}, not a tensor"
    elif grad.layout is not torch.strided:
        fault = "is sparse"
    elif grad.shape != member.shape:
        fault = f"has shape {tuple(grad.shape)}"
    elif not (grad.is_complex() if member.dtype.is_complex else grad.is_floating_point()):
        fault = f"has dtype {grad.dtype}, and the tensor {member.dtype}"
    elif grad.device != member.device:
        fault = f"is on {grad.device}, and the tensor on {member.device}"
    else:
        return -grad if member.options.maximize else grad
    raise ValueError(f"{member.rule.name}: the grad of {member} {fault}")
