"""Refuses, before a weight moves, the work that an engine would make wrong without a word."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from optdsl.runtime.distributed import engines
from optdsl.runtime.distributed.engines import Engine
from optdsl.runtime.distributed.needs import Needs, find_needs
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import Groups, Method, Rule
from optdsl.runtime.rule.hyperparameters import Answers, Reader

_CLIPS = "clips by the norm of all gradients (max_grad_norm)"
CLIPPING = Needs(whole_model=_CLIPS, whole_steps=_CLIPS)
_MOST_PARAMETERS = 10_007  # on one rank, as far as their random numbers are to differ from the next rank's
_FSDP2 = "Shard with FSDP2 (torch.distributed.fsdp.fully_shard), where this is exact"


class EngineGuard:
    """Compares what an optimizer needs with what its engine shows it."""

    def __init__(self, name: str, *process_groups: Any) -> None:
        """`process_groups` has the `process_group` of each optimizer that adds to the sums, if they have the option."""
        self._name, self._process_groups = name, process_groups
        self._passed: object = None
        self._has_warned = False

    def require(self, groups: Groups, needs: Needs) -> None:
        """Raise if an engine hides what `needs` asks for.

        It looks again only when the first parameter is another one, as it is once an engine has taken the groups.
        """
        key = needs, len(groups), [id(param) for group in groups[:1] for param in group["params"][:1]]
        if key != self._passed:
            for engine in {engines.calling_engine()}.union(*engines.fsdp_engines(groups)):
                self._compare(needs, engine)
            self._warn_of_ignored_parameters(groups, needs)
            self._passed = key

    def refuse_between_steps(self, groups: Groups, method: str) -> None:
        """Raise if an engine would keep a method that runs between steps from changing the model's weights."""
        if engines.is_given_to_deepspeed(groups):
            raise RuntimeError(
                f"{self._name}.{method}() cannot change the model's weights under DeepSpeed, "
                f"which gives the optimizer copies of them. {_FSDP2}"
            )

    def _compare(self, needs: Needs, engine: Engine | None) -> None:
        if engine is None:
            return
        if needs.whole_parameters and engine.flattens:
            reason, fault = needs.whole_parameters, "flattens parameters into buffers"
        elif needs.whole_steps and engine.steps_in_parts:
            reason, fault = needs.whole_steps, "calls step() once for each parameter group, or each part of one"
        elif needs.own_gradients and engine.copies:
            reason, fault = needs.own_gradients, "gives the optimizer gradients only within step()"
        elif needs.own_weights and engine.copies:
            reason, fault = needs.own_weights, "gives the optimizer copies of the weights"
        elif needs.whole_model and not all(map(engine.is_whole_over, self._process_groups or [None])):
            reason, fault = needs.whole_model, self._fault_of_sums()
        else:
            return
        clipping = ", or leave clipping to the engine" if needs is CLIPPING else ""
        raise RuntimeError(
            f"{self._name} {reason}, but {engine.name} {fault}, so the result would be wrong. {_FSDP2}{clipping}"
        )

    def _warn_of_ignored_parameters(self, groups: Groups, needs: Needs) -> None:
        """Warn of parameters that FSDP1 ignores.

        Only the user knows whether they are replicas or, like experts, differ.
        """
        if needs.whole_model and any(self._process_groups) and engines.is_ignored_by_fsdp(groups):
            self._warn(
                f"{self._name} {needs.whole_model}, and counts the parameters that FSDP1 ignores once for each rank "
                f"of process_group. That is wrong if the ranks hold copies of them. {_FSDP2}"
            )

    def _fault_of_sums(self) -> str:
        if not self._process_groups:
            return "shows each rank only a share of the model"
        if None in self._process_groups:
            return "shows each rank only a share of the model, and no process_group joins the shares"
        return "shares the model among other ranks than those of process_group"

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            warnings.warn(message, stacklevel=2)
            self._has_warned = True


class RuleGuard(EngineGuard):
    """The guard of one method of a rule."""

    def __init__(self, rule: Rule, method: Method, process_group: Any, tag_key: str) -> None:
        """Under `tag_key` a group has the name of its rule, and a version after a slash."""
        super().__init__(rule.name, process_group)
        self._rule, self._method, self._tag_key = rule, method, tag_key
        self._needs = partial(find_needs, rule, method)
        self._all_params: Sequence[Any] = ()

    @property
    def process_group(self) -> Any:
        """The ranks that hold the model's other parameters: the user's group, or else the engine's."""
        return self._process_groups[0]

    def tell_ranks_apart(self, members: list[Member], optimizers_group: Any) -> None:
        """Give each rank's parameters their own random numbers, although every rank numbers its parameters from 0."""
        if (group := self.process_group or optimizers_group) is None:
            return
        places = {id(param): place for place, param in enumerate(self._all_params)}
        first = group.rank() * _MOST_PARAMETERS
        for member in members:
            member.noise_offset = places.get(id(member.param), first + member.index) - member.index

    def check(self, groups: Groups, answers: Answers) -> None:
        """Raise if an engine would make this method wrong. Call it whenever the method is prepared."""
        self._passed, caller = None, engines.calling_engine()
        if caller and self.process_group is None:
            self._process_groups = (caller.process_group,)
        self._all_params = caller.all_params if caller else ()
        if caller is None and not self._method.counts:
            self.refuse_between_steps(groups, self._method.name)
        for number, holders in enumerate(held := engines.fsdp_engines(groups)):
            for engine in holders | {caller} if caller else holders:
                self._compare(self._needs(answers.of_group(number)), engine)
        if self._method.totals and any(held):
            for number, group in enumerate(groups):
                self._warn_of_ignored_parameters([group], self._needs(answers.of_group(number)))
        if caller and self._method.counts:
            self.check_hidden_groups()

    def check_hidden_groups(self) -> None:
        """A group whose turn is yet to come must be refused before the first group moves."""
        caller = engines.calling_engine()
        for group in caller.all_groups if caller else ():
            if str(group.get(self._tag_key)).partition("/")[0] == self._rule.name:
                self._compare(self._needs(Reader(self._rule, self._method).read([group]).of_group(0)), caller)

    def check_clipping(self, groups: Groups) -> None:
        self.require(groups, CLIPPING)


@contextmanager
def blaming_flattening(rule: Rule, groups: Groups) -> Iterator[None]:
    """Adds the cause to the error of a rule that refuses the shapes which FSDP1 has left."""
    try:
        yield
    except ValueError as error:
        reads_shapes = any(check.uses_shape and check.is_assertion for check in rule.step.checks)
        if reads_shapes and any(engine.flattens for each in engines.fsdp_engines(groups) for engine in each):
            raise ValueError(f"{error}. FSDP1 flattens parameters into buffers. {_FSDP2}") from None
        raise
