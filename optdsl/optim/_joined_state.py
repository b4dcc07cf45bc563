"""Several optimizers' `state` as one mapping."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optdsl.runtime.layers import parameters_of

_NO_DEFAULT: Any = object()


class JoinedState(MutableMapping[Any, Any]):
    """The members' `state`, which reads as torch's `defaultdict` does. An entry is kept by its parameter's member."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members
        self._unclaimed: dict[Any, Any] = defaultdict(dict)  # of tensors that are in no group, or not yet

    def hand_over(self) -> None:
        """Give each member the entries that were written before their parameters joined its groups."""
        for key in list(self._unclaimed):
            if (state := self._state_for(key)) is not self._unclaimed:
                state[key] = self._unclaimed.pop(key)

    def replaced_by(self, entries: Mapping[Any, Any]) -> "JoinedState":
        """The members' state from now on. This mapping keeps its entries, as a dict that was replaced would."""
        successor, shares = JoinedState(self._members), [defaultdict[Any, Any](dict) for _ in self._members]
        owners = {id(param): i for i, member in enumerate(self._members) for param in parameters_of(member)}
        former = {id(key): i for i, member in enumerate(self._members) for key in member.state}
        for key, entry in entries.items():
            owner = owners.get(id(key), former.get(id(key), None if isinstance(key, Tensor) else -1))
            (successor._unclaimed if owner is None else shares[owner])[key] = entry
        self._unclaimed, self._members = self.copy(), ()
        for member, share in zip(successor._members, shares, strict=True):
            member.state = share
        return successor

    def _states(self) -> list[MutableMapping[Any, Any]]:
        return [*(member.state for member in self._members), self._unclaimed]

    def _state_with(self, key: object) -> MutableMapping[Any, Any] | None:
        return next((state for state in self._states() if key in state), None)

    def _state_for(self, key: object) -> MutableMapping[Any, Any]:
        if self._members and not isinstance(key, Tensor):  # so that a checkpoint has it
            return self._members[-1].state
        owners = (member for member in self._members if any(key is param for param in parameters_of(member)))
        return next((member.state for member in owners), self._unclaimed)

    def _state_of(self, key: object) -> MutableMapping[Any, Any]:
        state = self._state_with(key)
        return self._state_for(key) if state is None else state

    def __getitem__(self, key: Any) -> Any:
        return self._state_of(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._state_of(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state_of(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._states())

    def __len__(self) -> int:
        return sum(map(len, self._states()))

    # Only indexing creates an entry, and the inherited forms of these four would index.
    def __contains__(self, key: object) -> bool:
        return self._state_with(key) is not None

    def get(self, key: Any, default: Any = None) -> Any:
        state = self._state_with(key)
        return default if state is None else state[key]

    def pop(self, key: Any, default: Any = _NO_DEFAULT) -> Any:
        return self._state_of(key).pop(key) if key in self or default is _NO_DEFAULT else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._state_of(key).setdefault(key, default)

    def copy(self) -> dict[Any, Any]:
        return defaultdict(dict, self.items())

    def __or__(self, other: Mapping[Any, Any]) -> dict[Any, Any]:
        return self.copy() | dict(other)

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def __repr__(self) -> str:
        return repr(dict(self))
