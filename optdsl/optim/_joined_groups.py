"""Several optimizers' `param_groups` as one list, which follows their changes and passes on its own."""

import sys
import weakref
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

Group = dict[str, Any]

_MONITORS = ("lightning.pytorch.callbacks.lr_monitor", "pytorch_lightning.callbacks.lr_monitor")


def _then_report(change: Any) -> Any:
    def method(self: "_ReportingList", *arguments: Any, **keywords: Any) -> Any:
        result = change(self, *arguments, **keywords)
        if self.joined and (joined := self.joined()):
            joined.agree()
        return result

    return method


class _ReportingList(list[Group]):
    """A list whose changes reach the members at once. Its copies are plain lists."""

    joined: "weakref.ref[JoinedGroups] | None" = None  # a list that a library rebuilt from its type has none

    append, extend, insert = map(_then_report, (list.append, list.extend, list.insert))
    pop, remove, clear = map(_then_report, (list.pop, list.remove, list.clear))
    sort, reverse = map(_then_report, (list.sort, list.reverse))
    __setitem__, __delitem__, __iadd__ = map(_then_report, (list.__setitem__, list.__delitem__, list.__iadd__))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, iter(self)


class JoinedGroups:
    """The list of all members' groups, with the member that each belongs to.

    A list that is assigned is kept as it is, as torch would keep it. It cannot report changes, and neither can the
    members' lists, so each use starts by comparing them all with what they were.
    """

    def __init__(self, members: Sequence[Optimizer], owners: Sequence[int] = ()) -> None:
        """`owners` gives the order of the groups. Without it, they are one member's after another's."""
        self._members = members
        self._groups: list[Group] = (reporting := _ReportingList())
        reporting.joined = weakref.ref(self)
        self._agreed: list[Group] = []  # the list as it last was
        self._owners = list(owners)  # of each of those groups
        self._shares: list[list[Group]] | None = None  # the members' lists as they last were
        # DeepSpeed takes groups out for the length of a step, and each must find its way back.
        self._former_owners = WeakIdKeyDictionary()

    def __reduce__(self) -> Any:
        self.agree()
        return type(self), (self._members, self._owners)

    def read(self) -> list[Group]:
        self.agree()
        return self._groups

    def assign(self, groups: Iterable[Group]) -> None:
        self.agree()
        self._groups = groups if isinstance(groups, list) else list(groups)
        self.agree()

    def owners(self) -> list[int]:
        """The index of each group's member."""
        self.agree()
        return self._owners

    def agree(self) -> None:
        """Pass the changes on each side to the other."""
        shares = [member.param_groups for member in self._members]
        is_edited = not _are_same(self._groups, self._agreed)
        if self._shares is not None and not is_edited and all(map(_are_same, shares, self._shares)):
            return
        if is_edited:
            self._pass_on_edits(shares)
        self._follow(shares)

    def _pass_on_edits(self, shares: list[list[Group]]) -> None:
        known = {id(group): owner for group, owner in zip(self._agreed, self._owners, strict=True)}
        kept = set(map(id, self._groups))
        for group, owner in zip(self._agreed, self._owners, strict=True):
            for param in group["params"] if id(group) not in kept else ():
                self._former_owners[param] = owner
        owners = [
            known[id(group)] if id(group) in known else self._owner_of_new(group, position, kept)
            for position, group in enumerate(self._groups)
        ]
        for index, share in enumerate(shares):
            # The member may have changed its list meanwhile too. What it dropped or added stays so.
            present = set(map(id, share))
            listed = [group for group, owner in zip(self._groups, owners, strict=True) if owner == index]
            added = [group for group in share if id(group) not in known and id(group) not in kept]
            share[:] = [group for group in listed if id(group) in present or id(group) not in known] + added
        self._owners = owners

    def _owner_of_new(self, group: Group, position: int, kept: set[int]) -> int:
        """The member that had its parameters, or the group in whose place it is, or else one whose keys it has."""
        params = group["params"] if isinstance(group.get("params"), list | tuple) else ()
        for param in params:
            if param in self._former_owners:
                return int(self._former_owners[param])
        if len(self._groups) == len(self._agreed) and id(self._agreed[position]) not in kept:
            return self._owners[position]
        fitting = [index for index, member in enumerate(self._members) if member.defaults.keys() <= group.keys()]
        return max(fitting, default=len(self._members) - 1)

    def _follow(self, shares: list[list[Group]]) -> None:
        """Fill each member's places with the groups that it has now. Further ones come after its last."""
        owners = list(self._owners)
        for index, share in enumerate(shares):
            places = [place for place, owner in enumerate(owners) if owner == index]
            for place in reversed(places[len(share) :]):
                del owners[place]
            end = places[-1] + 1 if places else sum(owner < index for owner in owners)
            owners[end:end] = [index] * (len(share) - len(places))
        remaining = list(map(iter, shares))
        self._agreed = [next(remaining[owner]) for owner in owners]
        self._owners, self._shares = owners, list(map(list, shares))
        list.__setitem__(self._groups, slice(None), self._agreed)


def _are_same(first: Sequence[Group], second: Sequence[Group]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def as_the_caller_reads(groups: list[Group]) -> list[Group]:
    """Return `groups`. Lightning's `LearningRateMonitor` gets copies of them that all have a `momentum`.

    It reads one key from all groups, and would log 0 for those with `betas`. The groups themselves cannot have that
    key: a loop that warms up each `momentum` that it finds would then change Adam's too.
    """
    if not any(map(sys.modules.__contains__, _MONITORS)):
        return groups
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("optdsl.optim."):
        frame = frame.f_back
    if frame.f_globals.get("__name__") not in _MONITORS:
        return groups
    return [{"momentum": group["betas"][0]} | group if "betas" in group else group for group in groups]
