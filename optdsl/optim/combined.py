"""Several optimizers, each with its own parameters, as one."""

import inspect
import textwrap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optdsl.optim._joined_groups import JoinedGroups, as_the_caller_reads
from optdsl.optim._joined_state import JoinedState
from optdsl.optim.wrapper._arguments import checked_inner, checked_number
from optdsl.optim.wrapper._delegate import Delegate, parts_of, step_with
from optdsl.optim.wrapper.lookahead import Lookahead
from optdsl.runtime import layers
from optdsl.runtime.layers import StateDict

# Where a checkpoint keeps what a member saves outside torch's layout. It is absent if no member does.
_EXTRAS = "member_extras"


class Combined(Delegate):
    """One `Optimizer` for schedulers, trainers and checkpoints, which steps each of `optimizers` in turn.

    `param_groups` and `state` hold the members' own groups and entries, and can be changed or assigned as in torch.
    `add_param_group` adds to the last member.

    Args:
        optimizers: instances of `torch.optim.Optimizer`. No parameter may be in two of them.
        max_grad_norm: clip by the norm of all members' gradients, without writing `.grad`. After a step,
            `grad_norm` is the norm before clipping.

    Example:
        >>> layer = torch.nn.Linear(4, 2)
        >>> optimizer = Combined(torch.optim.Muon([layer.weight]), torch.optim.AdamW([layer.bias]), max_grad_norm=1.0)
    """

    _rate_from = -1  # the member whose rate is in `defaults`, where transformers' schedulers look for the peak

    def __init__(self, *optimizers: Optimizer, max_grad_norm: float | None = None) -> None:
        if not optimizers:
            raise ValueError("optimizers is empty: Combined needs at least one")
        self.optimizers = tuple(checked_inner(f"optimizers[{i}]", member) for i, member in enumerate(optimizers))
        for index, member in enumerate(self.optimizers):
            closure = inspect.signature(type(_innermost(member)).step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise ValueError(f"{self._label(index)} needs to call the closure itself, and Combined calls it once")
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._check_disjoint()
        self._join(self.optimizers)
        super().__init__()

    def _join(self, members: Sequence[Optimizer], owners: Sequence[int] = ()) -> None:
        """Show these members' groups and state from now on. `owners` gives the order of the groups."""
        self.optimizers = tuple(members)
        self._groups, self._state = JoinedGroups(self.optimizers, owners), [JoinedState(self.optimizers)]
        vars(self).pop("_guard", None)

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
        return as_the_caller_reads(self._groups.read())

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups.assign(groups)

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        self._groups.agree()
        return self._state[0]

    @state.setter
    def state(self, entries: Mapping[Tensor, Any]) -> None:
        # In a list, so that an assignment through Lightning's proxy, which borrows these methods, reaches this object.
        if entries is not self.state:
            self._state[0] = self._state[0].replaced_by(entries)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The last member's defaults, for the keys that all members have. Schedulers look here for a momentum."""
        every = [member.defaults for member in self.optimizers]
        common = {key: value for key, value in every[-1].items() if all(key in defaults for defaults in every)}
        if "lr" in common:
            common["lr"] = every[self._rate_from]["lr"]
        if "betas" not in common and all("momentum" in defaults or "betas" in defaults for defaults in every):
            common["momentum"] = next(defaults["momentum"] for defaults in reversed(every) if "momentum" in defaults)
        return common

    @layers.closure_only
    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        """Call `closure` once, then step every member. One that `takes_loss` gets `loss`, or the closure's result."""
        self._before_step()
        result = loss
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        self._integrity.change(lambda: self._step_members(result if loss is None else loss))
        return result

    @property
    def takes_loss(self) -> bool:
        """Whether a member's step needs the loss."""
        return any(getattr(member, "takes_loss", False) for member in self.optimizers)

    def give(self, param: Tensor, /, **values: Any) -> None:
        """Pass Given values on to the member that has this parameter."""
        for index, member in enumerate(self.optimizers):
            if id(param) in map(id, layers.parameters_of(member)):
                if (give := getattr(member, "give", None)) is None:
                    raise ValueError(f"{self._label(index)} has this parameter, and can be given nothing")
                give(param, **values)
                return
        raise ValueError("Combined.give takes one of the optimizer's parameters first")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self._with_groups():
            member.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the last member. For another, call `optimizers[i].add_param_group`."""
        self._groups.agree()
        last = self.optimizers[-1]
        last.add_param_group(param_group)
        try:
            self._check_disjoint()
        except ValueError:
            last.param_groups.pop()
            raise
        self._groups.agree()

    def explain(self) -> str:
        """What each member's `explain()` says, in turn. A member's groups are numbered as it numbers them."""
        texts = [] if self.max_grad_norm is None else [f"Combined, with max_grad_norm={self.max_grad_norm} over:"]
        for member in self._with_groups():
            explain = getattr(member, "explain", None)
            texts.append(explain() if explain else f"{type(member).__name__}, which runs its own code")
        return "\n".join(texts)

    def extra_repr(self) -> str:
        return f"max_grad_norm={self.max_grad_norm}"

    def __repr__(self) -> str:
        body = "\n".join([self.extra_repr(), *map(repr, self.optimizers)])
        return f"{type(self).__name__} (\n{textwrap.indent(body, '    ')}\n)"

    def __getattr__(self, name: str) -> Callable[[], None]:
        # Trainers ask `hasattr(optimizer, "train")`, so these methods exist only if a member has them.
        members = vars(self).get("optimizers", ())
        is_method = name in ("train", "eval", "share_memory") or any(name in layers.further_methods(m) for m in members)
        if not is_method or not any(hasattr(each, name) for each in members):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def call_members() -> None:
            for member in self._with_groups():
                if hasattr(member, name):
                    getattr(member, name)()

        return lambda: self._integrity.change(call_members)

    def __getstate__(self) -> dict[str, Any]:
        self._with_groups()
        # Like a hook, what `create_optimizer` has attached is not copied. It may hold a process group.
        return {name: value for name, value in super().__getstate__().items() if name not in ("_state", "_regrouped")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The first release pickled only the members.
        vars(self).setdefault("_groups", JoinedGroups(self.optimizers))
        vars(self).setdefault("_state", [JoinedState(self.optimizers)])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_groups(self) -> list[Optimizer]:
        """The members that have groups now, once all changes to `param_groups` and `state` have reached them."""
        self._groups.agree()
        self._state[0].hand_over()
        return [member for member in self.optimizers if member.param_groups]

    @cached_property
    def _guard(self) -> layers.EngineGuard:
        return layers.engine_guard(type(self).__name__, list(map(_innermost, self.optimizers)))

    def _check_engine(self) -> None:
        if self.max_grad_norm is not None:
            self._guard.require(self.param_groups, layers.CLIPPING)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self) -> None:
        self._integrity.require()
        self._refuse_graph_capture()
        members = self._with_groups()
        # A member may have been given a group directly.
        self._check_disjoint()
        self._check_engine()
        # torch's cyclic schedulers write one key in all groups: "momentum", when only some members have betas.
        for member in members:
            if "betas" in member.defaults and "momentum" not in member.defaults:
                for group in member.param_groups:
                    if "momentum" in group:
                        group["betas"] = (group["momentum"], *group["betas"][1:])

    def _inner(self) -> Sequence[Optimizer]:
        return self.optimizers

    def _refuse_graph_capture(self) -> None:
        """A generated member or a wrapper refuses for itself, before any member has stepped."""
        for index, member in enumerate(self.optimizers) if layers.capture.is_capturing() else ():
            is_ours = isinstance(member, Delegate | layers.RuleOptimizer)
            if not (is_ours or all(group.get("capturable") for group in member.param_groups)):
                raise RuntimeError(
                    f"Combined.step() cannot be captured in a CUDA graph: {self._label(index)} lacks capturable=True"
                )

    def _step_members(self, loss: Any) -> None:
        members = self._with_groups()
        try:
            self._open_members(members, loss)
            if self.max_grad_norm is None:
                for member in members:
                    step_with(member, loss)
            else:
                self._step_clipped(members, self.max_grad_norm, loss)
        finally:
            self._close_members()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _open_members(self, members: list[Optimizer], loss: Any) -> None:
        """Let all members refuse, or run out of memory, before the first one steps. Hidden groups count too.

        Their lists of calls then run one after another. From the first member that is not a generated optimizer with
        a plain `step`, each is checked again at its turn.
        """
        measured = [] if self.max_grad_norm is None else list(map(_innermost, members))
        is_undisturbed = True
        for member in self.optimizers:
            is_undisturbed = is_undisturbed and layers.has_plain_step(member)
            if member in members[:1] and not is_undisturbed:  # it checks itself, after its hooks and before any store
                if measured and isinstance(measured[0], layers.RuleOptimizer):
                    layers.open_for_norm(measured[0])
                continue
            for part in parts_of(member):
                if isinstance(part, layers.RuleOptimizer):
                    layers.open_ahead(part, loss, is_undisturbed=is_undisturbed, for_norm=part in measured)
                elif isinstance(part, Delegate):
                    part._before_step() if part.param_groups else part._check_engine()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _close_members(self) -> None:
        for part in parts_of(self):
            if isinstance(part, layers.RuleOptimizer):
                layers.close_ahead(part)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_clipped(self, members: list[Optimizer], limit: float, loss: Any) -> None:
        norm = layers.gradient_norm(list(map(_innermost, members)))
        self.grad_norm, factor = norm, layers.clipping_factor(norm, limit)
        for member in members:
            with layers.scaled_gradients(_innermost(member), factor):
                step_with(member, loss)

    def _label(self, index: int) -> str:
        return f"optimizers[{index}] ({type(self.optimizers[index]).__name__})"

    def _check_disjoint(self) -> None:
        params = list(chain.from_iterable(map(layers.parameters_of, self.optimizers)))
        if len(set(map(id, params))) == len(params):  # the usual case, without a loop in Python
            return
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
        pairs = list(zip(groups, self._groups.owners(), strict=True))
        return [[group for group, owner in pairs if owner == index] for index in range(len(self.optimizers))]

    def _make_state_dict(self) -> StateDict:
        members = self._with_groups()
        extras = [dict(member.state_dict()) if member in members else {} for member in self.optimizers]
        own_groups = [iter(extra.pop("param_groups", ())) for extra in extras]
        own_states = [dict(extra.pop("state", {})) for extra in extras]
        state: dict[int, Any] = {}
        groups = []
        for owner in self._groups.owners():
            group = next(own_groups[owner])
            keys = range(len(state), len(state) + len(group["params"]))
            state |= {key: own_states[owner].pop(own, {}) for key, own in zip(keys, group["params"], strict=True)}
            groups.append(group | {"params": list(keys)})
        extras = [extra | {"state": rest} if rest else extra for extra, rest in zip(extras, own_states, strict=True)]
        # Once there is any state, torch.distributed.checkpoint wants an entry for a stateless member's parameters too.
        saved = {"state": state if any(state.values()) else {}, "param_groups": groups}
        return saved | {_EXTRAS: extras} if any(extras) else saved

    def _take_state_dict(self, state_dict: StateDict) -> None:
        self._with_groups()
        layers.match(self, state_dict, is_strict=True)
        extras = state_dict.get(_EXTRAS, [{}] * len(self.optimizers))
        if len(extras) != len(self.optimizers):
            raise ValueError(f"{_EXTRAS!r} is for {len(extras)} optimizers, and there are {len(self.optimizers)}")
        shares = zip(self._shares(state_dict["param_groups"]), extras, strict=True)
        checkpoints = [_member_checkpoint(state_dict["state"], groups, extra) for groups, extra in shares]

        def call(action: Callable[[Optimizer, StateDict], Any], index: int) -> Any:
            if not checkpoints[index]["param_groups"]:
                return True
            try:
                return action(self.optimizers[index], checkpoints[index])
            except ValueError as error:
                raise ValueError(f"{self._label(index)}: {error}") from error

        accepted = [call(layers.check_ahead, index) for index in range(len(checkpoints))]
        layers.hold_signals()
        with ExitStack() as undo:
            for index, member in enumerate(self.optimizers):
                if not member.param_groups:
                    continue
                # Undoing keeps the old state alive, so prepare it only while a later member may yet refuse.
                restore = layers.begin_storing if all(accepted[index + 1 :]) else layers.prepare_undo(member)
                call(layers.load_whole, index)
                undo.callback(restore)
            undo.pop_all()
        self._groups.agree()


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
