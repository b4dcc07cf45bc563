"""Gives an optimizer from `create_optimizer` the groups of the checkpoint that it is about to load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from optdsl.optim._assignment import Group
from optdsl.optim._fallback import Maker
from optdsl.optim._saved_assignment import Plan, SavedAssignment
from optdsl.optim.combined import Combined
from optdsl.runtime import layers

_schedulers = layers.Instances(("torch.optim.lr_scheduler", "LRScheduler"))
_FOR_EACH_GROUP = ("lr_lambdas", "base_lrs", "_last_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


@dataclass(frozen=True)
class Regrouping:
    """What an optimizer keeps of its call of `create_optimizer`, to make other groups later."""

    assignment: SavedAssignment
    fallbacks: Sequence[Maker]

    @contextmanager
    def __call__(self, optimizer: Any, saved: layers.StateDict) -> Iterator[None]:
        """The optimizer has the checkpoint's groups within the block, and keeps them unless that raises."""
        plan = self.assignment.plan(optimizer, saved)
        if not plan or not self.assignment.differs(optimizer, plan):
            yield
            return
        layers.hold_signals()
        is_combined, groups = isinstance(optimizer, Combined), list(optimizer.param_groups)
        former = optimizer.optimizers if is_combined else [optimizer]
        joined = (former, list(optimizer._groups.owners())) if is_combined else None
        members, shares = self._members(former, plan), [list(member.param_groups) for member in former]
        owners = [min(index, len(members) - 1) for index, _ in plan]
        try:
            for member in members:
                member.param_groups.clear()
            for owner, (_, group) in zip(owners, plan, strict=True):
                members[owner].add_param_group(group)
            for member in members:
                layers.settle_chunks(member)
            if is_combined:
                optimizer._join(members, owners)
            yield
        except BaseException:
            for member, share in zip(former, shares, strict=True):
                member.param_groups[:] = share
                layers.settle_chunks(member)
            if joined:
                optimizer._join(*joined)
            raise
        for member in members:
            if not member.param_groups:  # the load has passed it by
                member.state.clear()
        _refit_schedulers(groups, optimizer.param_groups, saved["param_groups"])

    def _members(self, former: Sequence[Any], plan: Plan) -> list[Any]:
        """The optimizers for the plan: the present ones, but for a fallback of another class."""
        rules, indices = self.assignment.rules, {index for index, _ in plan}
        last, name = max(indices), layers.traits(former[-1]).name
        if len(former) == 1 and [rules[index].name for index in indices] != [name]:
            raise ValueError(
                f"the checkpoint's parameters belong to {' and '.join(rules[i].name for i in sorted(indices))}, and "
                f"here all belong to {name}: make the optimizer with create_optimizer(..., assignment_from=state_dict)"
            )
        return [*former[:-1], self.fallbacks[last - 1]() if last and rules[last].name != name else former[-1]]


def _refit_schedulers(before: list[Group], after: list[Group], saved: Sequence[Group]) -> None:
    """Give each scheduler of the former groups an item for each new one. Its own load would keep `lr_lambdas`."""
    places = {id(param): index for index, group in enumerate(before) for param in group["params"]}
    sources = [places[id(group["params"][0])] for group in after]
    for scheduler in _schedulers:
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        if not groups or groups[0] is not after[0]:
            continue
        for name in _FOR_EACH_GROUP if len(before) != len(after) else ():
            if isinstance(items := vars(scheduler).get(name), list) and len(items) == len(before):
                setattr(scheduler, name, [items[source] for source in sources])
        if "base_lrs" in vars(scheduler):
            scheduler.base_lrs = [theirs.get("initial_lr", theirs.get("lr")) for theirs in saved]
