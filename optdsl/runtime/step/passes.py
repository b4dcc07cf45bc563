"""Runs a rule's further methods as passes over tensors that a wrapper owns, beside another optimizer's parameters."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch.optim import Optimizer

from optdsl.runtime.options import Options, StateDtypes
from optdsl.runtime.params import dtensor, formats, host_memory, state
from optdsl.runtime.params.storage import Format, remainder_key
from optdsl.runtime.rule.description import Groups, Rule, States, Values
from optdsl.runtime.step.backend_choice import BackendChooser
from optdsl.runtime.step.stepper import Stepper

Buffers = dict[str, torch.Tensor]  # of one parameter, under the names of the rule's states
AllBuffers = Mapping[torch.Tensor, Buffers]

_SEED_STRIDE = 0x3C6EF372  # any large number


class Passes:
    """The kernels of one wrapper. They round as the parameters' groups say, and use the base's Kahan remainders."""

    def __init__(self, rule: Rule, options: Options, depth: int) -> None:
        """`depth` is different for each of several wrappers around one optimizer, and at least 1."""
        chooser, self._offloads = BackendChooser(options), options.offload_state
        self._steppers = {method.name: Stepper(rule, method, chooser) for method in rule.methods}
        # With the base's seed, a pass would draw the bits that have just rounded the weight, and be biased.
        self._seed_offset = depth * _SEED_STRIDE
        self._hyperparameters = tuple(rule.hyperparameters)
        self._counts = state.SpareCounts()
        self._has_compiled: set[str] = set()

    def placing(self, buffers: Iterable[tuple[torch.Tensor, torch.dtype]]) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function that puts each of these new buffers where the passes want it: with `offload_state`, on the host.

        `buffers` has the parameter and the dtype of each.
        """
        if not self._offloads:
            return lambda buffer: buffer
        with torch.no_grad():
            sizes = [(param.device, dtensor.local(param).numel() * dtype.itemsize) for param, dtype in buffers]
        pool = host_memory.Pool(each for each in sizes if host_memory.can_map(each[0]))

        @torch.no_grad()
        def place(buffer: torch.Tensor) -> torch.Tensor:
            if not host_memory.can_map(buffer.device):
                return buffer
            part, sharding = dtensor.local(buffer), dtensor.Sharding.of(buffer)
            moved = pool.zeros_like(part, part.device).copy_(part)
            return sharding.wrap(moved, tuple(buffer.shape)) if sharding else moved

        return place

    def compile(self, name: str, base: Optimizer, buffers: AllBuffers, at_random: bool, **arguments: Any) -> None:
        """Load a pass's kernels, the first time, so that this need not happen in the middle of a step."""
        if name not in self._has_compiled:
            with torch.no_grad():
                stepper = self._steppers[name]
                stepper.close(stepper.open(*self._view(base, buffers, at_random, arguments)))
            self._has_compiled.add(name)

    def run(self, name: str, base: Optimizer, buffers: AllBuffers, key: int, at_random: bool, **arguments: Any) -> bool:
        """Run a pass with the hyperparameters `arguments`. Returns whether it rounded any tensor stochastically.

        It does where the group asks for that, and with `at_random` in every group. `key` picks the random bits.
        """
        groups, states = self._view(base, buffers, at_random, arguments)
        for count in self._counts.values():
            count.fill_(key)
        with torch.no_grad():
            buckets = self._steppers[name].run(groups, states).buckets
        for param, entries in states.items():  # the pass may have made state, or laid it out anew
            del entries["step"]
            for remainder in entries.keys() & state.keys_of(None):
                base.state[param][remainder] = entries.pop(remainder)
            buffers[param].update(entries)
        return any(form.rounding == "stochastic" for bucket in buckets for _, form in bucket.work.formats)

    def run_on_groups(self, name: str, groups: Groups, key: int) -> None:
        """Run a pass that has no buffers, with each group's own hyperparameters. It leaves Kahan remainders alone."""
        shown = [
            {
                **{own: group[own] for own in (*self._hyperparameters, "params", "param_names") if own in group},
                "rounding": "nearest" if group.get("rounding") == "nearest" else "stochastic",
                "rounding_seed": (group.get("rounding_seed") or 0) + self._seed_offset,
            }
            for group in groups
        ]
        states = {param: {"step": self._counts[param.device]} for group in groups for param in group["params"]}
        for count in self._counts.values():
            count.fill_(key)
        with torch.no_grad():
            self._steppers[name].run(shown, states)

    def _view(self, base: Optimizer, buffers: AllBuffers, at_random: bool, arguments: Values) -> tuple[Groups, States]:
        """The parameters that have buffers, as the groups and the state of an optimizer."""
        states: States = {}
        keyed = []
        for group in base.param_groups:
            seed = (group.get("rounding_seed") or 0) + self._seed_offset
            is_random = at_random or group.get("rounding") != "nearest"
            for param in group["params"]:
                if (own := buffers.get(param)) is None or param in states:
                    continue
                states[param] = entries = {**own, "step": self._counts[param.device]}
                rounding = "stochastic" if is_random else "nearest"
                if (remainder := _remainder(base, group, param)) is not None:
                    rounding = group["rounding"]
                    entries[str(remainder_key(None, rounding))] = remainder
                keyed.append(((rounding, seed, {name: tensor.dtype for name, tensor in own.items()}), param))
        groups = []
        for (rounding, seed, dtypes), alike in groupby(keyed, key=itemgetter(0)):
            options = {"rounding": rounding, "rounding_seed": seed, "state_dtype": StateDtypes(dtypes)}
            groups.append({**arguments, **options, "params": [param for _, param in alike]})
        return groups, states


def buffer_dtype(group: Mapping[str, Any], param: torch.Tensor) -> torch.dtype:
    """The narrowest dtype that holds the parameter's value, which under Kahan rounding includes its remainder."""
    return torch.float32 if _remainder_key(group, param) else param.dtype


def _remainder_key(group: Mapping[str, Any], param: torch.Tensor) -> str | None:
    return remainder_key(None, str(group.get("rounding"))) if param.dtype.itemsize == 2 else None


def _remainder(base: Optimizer, group: Mapping[str, Any], param: torch.Tensor) -> torch.Tensor | None:
    key = _remainder_key(group, param)
    return base.state.get(param, {}).get(key) if key else None


@torch.no_grad()
def copy_weights(base: Optimizer, group: Mapping[str, Any], param: torch.Tensor) -> torch.Tensor:
    """The parameter's value, in `buffer_dtype`."""
    copy = param.detach().to(buffer_dtype(group, param), copy=True)
    if (remainder := _remainder(base, group, param)) is not None:
        parts = dtensor.local(param), dtensor.local(remainder).to(dtensor.local(param).device)
        dtensor.local(copy).copy_(formats.load(Format(param.dtype, group["rounding"]), *parts, copy.dtype))
    return copy
