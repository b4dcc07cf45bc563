"""Several optimizers, each with its own parameters, as one."""

import inspect
import textwrap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optdsl.optim.wrapper._arguments import checked_number, checked_optimizer
from optdsl.optim.wrapper._delegate import Delegate, parts_of
from optdsl.optim.wrapper.lookahead import Lookahead
from optdsl.runtime import layers
from optdsl.runtime.layers import StateDict

# Where a checkpoint keeps what a member saves outside torch's layout. It is absent if no member does.
_EXTRAS = "member_extras"


class Combined(Delegate):
    """One `Optimizer` for schedulers, trainers and checkpoints, which steps each of `optimizers` in turn.

    `param_groups` are the members' own groups, in order. `add_param_group` adds to the last member.

    Args:
        optimizers: instances of `torch.optim.Optimizer`. No parameter may be in two of them.
        max_grad_norm: clip by the norm of all members' gradients, without writing `.grad`. After a step,
            `grad_norm` is the norm before clipping.

    Example:
        >>> layer = torch.nn.Linear(4, 2)
        >>> optimizer = Combined(torch.optim.Muon([layer.weight]), torch.optim.AdamW([layer.bias]), max_grad_norm=1.0)
    """

    def __init__(self, *optimizers: Optimizer, max_grad_norm: float | None = None) -> None:
        if not optimizers:
            raise ValueError("optimizers is empty: Combined needs at least one")
        self.optimizers = tuple(checked_optimizer(f"optimizers[{i}]", member) for i, member in enumerate(optimizers))
        for index, member in enumerate(self.optimizers):
            closure = inspect.signature(type(_innermost(member)).step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise ValueError(f"{self._label(index)} needs to call the closure itself, and Combined calls it once")
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._check_disjoint()
        super().__init__()

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        # Infinity measures the norm and never clips.
        if value is not None and value != torch.inf and (value := checked_number("max_grad_norm", value, 0)) == 0:
            raise ValueError("max_grad_norm must be above 0, or None for no clipping")
        self._max_grad_norm = None if value is None else float(value)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.optimizers for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if len(groups) != len(self.param_groups):
            raise ValueError(f"param_groups must stay {len(self.param_groups)} groups: use add_param_group")
        for member, share in zip(self.optimizers, self._shares(groups), strict=True):
            member.param_groups = share

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        return _JoinedState(self.optimizers)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The last member's defaults, for the keys that all members have. Schedulers look here for a momentum."""
        every = [member.defaults for member in self.optimizers]
        common = {key: value for key, value in every[-1].items() if all(key in defaults for defaults in every)}
        if "betas" not in common and all("momentum" in defaults or "betas" in defaults for defaults in every):
            common["momentum"] = next(defaults["momentum"] for defaults in reversed(every) if "momentum" in defaults)
        return common

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call `closure` once, then step every member."""
        self._before_step()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._integrity.change(self._step_members)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.optimizers:
            member.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the last member. For another, call `optimizers[i].add_param_group`."""
        last = self.optimizers[-1]
        last.add_param_group(param_group)
        try:
            self._check_disjoint()
        except ValueError:
            last.param_groups.pop()
            raise

    def extra_repr(self) -> str:
        return f"max_grad_norm={self.max_grad_norm}"

    def __repr__(self) -> str:
        body = "\n".join([self.extra_repr(), *map(repr, self.optimizers)])
        return f"{type(self).__name__} (\n{textwrap.indent(body, '    ')}\n)"

    def __getattr__(self, name: str) -> Callable[[], None]:
        # Trainers ask `hasattr(optimizer, "train")`, so the two methods exist only if a member has them.
        members = self.optimizers if name in ("train", "eval") else ()
        methods = [getattr(member, name) for member in members if hasattr(member, name)]
        if not methods:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def switch_mode() -> None:
            for method in methods:
                method()

        return switch_mode

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self) -> None:
        self._integrity.require()
        self._refuse_graph_capture()
        # A member may have been given a group directly.
        self._check_disjoint()
        # torch's cyclic schedulers write one key in all groups: "momentum", when only some members have betas.
        for member in self.optimizers:
            if "betas" in member.defaults and "momentum" not in member.defaults:
                for group in member.param_groups:
                    if "momentum" in group:
                        group["betas"] = (group["momentum"], *group["betas"][1:])

    def _inner(self) -> Sequence[Optimizer]:
        return self.optimizers

    def _step_members(self) -> None:
        self._check_later_members()
        if self.max_grad_norm is None:
            for member in self.optimizers:
                member.step()
        else:
            self._step_clipped(self.max_grad_norm)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check_later_members(self) -> None:
        """So that a member's refusal comes before the first member has stepped."""
        for part in chain.from_iterable(map(parts_of, self.optimizers[1:])):
            if isinstance(part, Delegate):
                part._before_step()
            else:
                layers.check_step(part)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_clipped(self, limit: float) -> None:
        self.grad_norm = layers.gradient_norm(list(map(_innermost, self.optimizers)))
        factor = layers.clipping_factor(self.grad_norm, limit)
        for member in self.optimizers:
            with layers.scaled_gradients(_innermost(member), factor):
                member.step()

    def _label(self, index: int) -> str:
        return f"optimizers[{index}] ({type(self.optimizers[index]).__name__})"

    def _check_disjoint(self) -> None:
        owners: dict[int, int] = {}
        for index, member in enumerate(self.optimizers):
            for group in member.param_groups:
                for position, param in enumerate(group["params"]):
                    if (owner := owners.setdefault(id(param), index)) != index:
                        name = repr(group["param_names"][position]) if "param_names" in group else None
                        raise ValueError(
                            f"the parameter {name or f'of shape {tuple(param.shape)}'} is in both "
                            f"{self._label(owner)} and {self._label(index)}"
                        )

    def _shares(self, groups: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        """Cut a list with an item for each group into a list for each member."""
        remaining = iter(groups)
        return [[next(remaining) for _ in member.param_groups] for member in self.optimizers]

    def _make_state_dict(self) -> StateDict:
        state: dict[int, Any] = {}
        groups, extras, start = [], [], 0
        for member in self.optimizers:
            extra = dict(member.state_dict())
            own_groups, own_state = extra.pop("param_groups"), dict(extra.pop("state"))
            for group in own_groups:
                keys = range(start, start + len(group["params"]))
                state |= {key: own_state.pop(own, {}) for key, own in zip(keys, group["params"], strict=True)}
                groups.append(group | {"params": list(keys)})
                start = keys.stop
            extras.append(extra | {"state": own_state} if own_state else extra)
        # Once there is any state, torch.distributed.checkpoint wants an entry for a stateless member's parameters too.
        saved = {"state": state if any(state.values()) else {}, "param_groups": groups}
        return saved | {_EXTRAS: extras} if any(extras) else saved

    def _take_state_dict(self, state_dict: StateDict) -> None:
        layers.match(self, state_dict, is_strict=True)
        extras = state_dict.get(_EXTRAS, [{}] * len(self.optimizers))
        if len(extras) != len(self.optimizers):
            raise ValueError(f"{_EXTRAS!r} is for {len(extras)} optimizers, and there are {len(self.optimizers)}")
        shares = zip(self._shares(state_dict["param_groups"]), extras, strict=True)
        checkpoints = [_member_checkpoint(state_dict["state"], groups, extra) for groups, extra in shares]

        def call(action: Callable[[Optimizer, StateDict], Any], index: int) -> Any:
            try:
                return action(self.optimizers[index], checkpoints[index])
            except ValueError as error:
                raise ValueError(f"{self._label(index)}: {error}") from error

        accepted = [call(layers.check_ahead, index) for index in range(len(checkpoints))]
        layers.hold_signals()
        with ExitStack() as undo:
            for index, member in enumerate(self.optimizers):
                # Undoing keeps the old state alive, so prepare it only while a later member may yet refuse.
                restore = layers.begin_storing if all(accepted[index + 1 :]) else layers.prepare_undo(member)
                call(layers.load_whole, index)
                undo.callback(restore)
            undo.pop_all()


def _innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that reads the gradients, inside any wrappers."""
    return _innermost(optimizer.base_optimizer) if isinstance(optimizer, Lookahead) else optimizer


def _member_checkpoint(state: dict[Any, Any], groups: list[dict[str, Any]], extra: StateDict) -> StateDict:
    """What the member would have saved: parameters are numbered from 0, unless they go by name."""
    keys = chain.from_iterable(group["params"] for group in groups)
    own_keys = {key: number if isinstance(key, int) else key for number, key in enumerate(keys)}
    return extra | {
        "state": extra.get("state", {}) | {own: state[key] for key, own in own_keys.items() if state.get(key)},
        "param_groups": [group | {"params": [own_keys[key] for key in group["params"]]} for group in groups],
    }


class _JoinedState(MutableMapping[Tensor, Any]):
    """The members' `state` as one mapping. Reads and writes go to the member that has the parameter."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members

    def _state_of(self, param: Tensor) -> MutableMapping[Tensor, Any]:
        for member in self._members:
            if param in member.state:
                return member.state
        for member in self._members:
            if any(param is own for group in member.param_groups for own in group["params"]):
                return member.state
        raise KeyError("the tensor is not a parameter of any of the combined optimizers")

    def __getitem__(self, param: Tensor) -> Any:
        return self._state_of(param)[param]

    def __setitem__(self, param: Tensor, value: Any) -> None:
        self._state_of(param)[param] = value

    def __delitem__(self, param: Tensor) -> None:
        del self._state_of(param)[param]

    def __iter__(self) -> Iterator[Tensor]:
        return chain.from_iterable(member.state for member in self._members)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    # As with torch's defaultdict, only indexing creates an entry.
    def __contains__(self, param: object) -> bool:
        return any(param in member.state for member in self._members)

    def get(self, param: Tensor, default: Any = None) -> Any:
        return next((member.state[param] for member in self._members if param in member.state), default)

    def __repr__(self) -> str:
        return repr(dict(self))
