"""The work between two stages when parameters are sharded, or sums are over a process group."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from optdsl.runtime.backend.runner import Call, Runner, StageRunner, as_float64
from optdsl.runtime.backend.scratch import Room
from optdsl.runtime.backend.stages import OneProcess
from optdsl.runtime.distributed import matrix_owners
from optdsl.runtime.distributed.collectives import reduce_over_group
from optdsl.runtime.distributed.reductions import GRADIENT_STAGE, ShardReductions, key_of, presence_check
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.runs import runs_of
from optdsl.runtime.rule.description import Method, TorchCode


class ManyProcesses(OneProcess):
    """Adds the collectives between stages, for one set of runners."""

    def __init__(
        self, method: Method, runners: Sequence[Runner], sharded: list[Member], process_group: Any, group_count: int
    ) -> None:
        """`sharded` includes members without a gradient, since every rank must lay a collective out alike."""
        self._process_group = process_group
        self.rooms: list[Room] = []  # the scratch that the calls bound so far need
        self._positions = {key_of(run): [(each, i)] for each in runners for i, run in enumerate(each.runs)}
        self._present: dict[tuple[int, int], list[tuple[Runner, int]]] = {}  # the same for whole parameters
        for runner in runners:
            for position, member in enumerate(runner.members):
                self._present.setdefault(key_of(member.whole), []).append((runner, position))
        waves: dict[int, list[Member]] = {}
        for run in (run for member in sharded for run in runs_of(member) if run.sharding):
            waves.setdefault(run.wave, []).append(run)
        presence = presence_check(sharded, self._present)
        self._gradients = ShardReductions(method, GRADIENT_STAGE, sharded, self._present, presence)
        self._reductions = {
            wave: [ShardReductions(method, stage, members, self._positions, presence) for stage in method.stages]
            for wave, members in waves.items()
        }
        gathers = any(member.placing.is_gathered for member in sharded)
        # The check otherwise rides on the first collective, which may follow the first store.
        variants = {variant for member in sharded for variant in member.variants}
        is_late = method.takes_gradient and any(method.first_storing(v) < len(method.stages) - 1 for v in variants)
        is_late &= any(map(any, self._reductions.values()))
        self._before_stages = presence if gathers or is_late else None
        self._has_checked_presence = False
        self._sums_over_group = bool(process_group and method.totals)
        # Whether each parameter group has members. Without PerGroup state, all count as one.
        present = {member.group for runner in runners for member in runner.members}
        self._has_members = [n in present for n in range(group_count)] if method.per_group else [bool(present)]
        self.members_anywhere: Sequence[Any] = self._has_members  # the same over all ranks, as of the last sum

    def start(self) -> None:
        self._has_checked_presence = bool(self._before_stages)
        if self._before_stages:
            self._before_stages.run()

    def joins(self, wave: int) -> bool:
        """Whether ranks exchange anything between the stages of this wave."""
        return self._sums_over_group or any(self._reductions.get(wave, ()))

    def bind_reductions(self, wave: int, index: int) -> list[Call]:
        stages = self._reductions.get(wave)
        return [partial(self._complete, stages[index])] if stages and stages[index] else []

    def complete_gradient_norms(self) -> None:
        self._complete(self._gradients)

    def _complete(self, reductions: ShardReductions) -> None:
        if reductions:
            reductions.run(checks_presence=not self._has_checked_presence)
            self._has_checked_presence = True

    def add_up(self, terms: list[list[Any]]) -> list[Any]:
        if self._process_group is None:
            return super().add_up(terms)
        sums = super().add_up([*terms, *([float(has)] for has in self._has_members)])
        device = next((each.device for each in sums if isinstance(each, torch.Tensor)), torch.device("cpu"))
        stacked = torch.stack([as_float64(each, device) for each in sums])
        sums = list(reduce_over_group(stacked, self._process_group))
        self.members_anywhere = sums[len(terms) :]
        return sums[: len(terms)]

    def bind_torch_code(self, method: Method, code: TorchCode, runners: Sequence[StageRunner]) -> list[Call]:
        # An eager member's chunks may lie partly whole on this rank, and partly across ranks.
        whole = [runner for runner in runners if runner.members[0].chunking or not runner.members[0].sharding]
        cut = (run for runner in runners for run in runner.runs if run.sharding and code.when(run.variant))  # type: ignore[attr-defined]
        positions = {run: self._positions[key_of(run)][0] for run in cut}
        calls = super().bind_torch_code(method, code, whole)
        exchanges, rooms = matrix_owners.bind(method, code, positions) if positions else ([], [])
        self.rooms += rooms
        return calls + exchanges
