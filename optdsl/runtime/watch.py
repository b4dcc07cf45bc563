"""Notices, before every launch, that a bucket's tensors are no longer what its tables describe."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any, NamedTuple

import torch

from optdsl.runtime import layouts, shards
from optdsl.runtime.members import Member
from optdsl.runtime.runner import GRADIENT_COLUMN, STEP_COLUMN, Columns

States = Mapping[torch.Tensor, dict[str, Any]]

# Mapping unbound methods over lists keeps the loop over tensors in C.
_gradient = attrgetter("grad")
_data_ptr = torch.Tensor.data_ptr
_offset = torch.Tensor.storage_offset
# A freed storage's address is null, so a view into it has its offset for an address.
_SUSPICIOUSLY_LOW = 1 << 40


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _cannot_confirm(*tensors: torch.Tensor) -> bool:
    return False


def _quick_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's guards compare all of `_layout` in C++. They are private, so they may only ever confirm."""
    with suppress(Exception):
        guards: Any = torch._C._dynamo.guards.TensorGuards
        check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return check
    return _cannot_confirm


class _Layouts:
    """How some tensors lay, to compare their successors with."""

    def __init__(self, expected: list[tuple[Any, ...]], has_addresses: bool) -> None:
        self.expected = expected
        self._has_addresses = has_addresses
        self._confirm: Callable[..., bool] = _cannot_confirm

    @classmethod
    def of(cls, tensors: list[torch.Tensor], has_addresses: bool) -> "_Layouts":
        return cls(list(map(_layout, tensors)), has_addresses)._guarding(tensors)

    def _guarding(self, tensors: list[torch.Tensor]) -> "_Layouts":
        if self._has_addresses and tensors:
            self._confirm = _quick_check(tensors)
        return self

    def match(self, tensors: list[torch.Tensor]) -> bool:
        if self._confirm(*tensors):
            return True
        if not all(map(is_not, tensors, repeat(None))) or list(map(_layout, tensors)) != self.expected:
            return False
        self._guarding(tensors)  # the guards also mind `requires_grad`, autocast and inference mode
        return True


class Seen(NamedTuple):
    """The tensors of the members that take part in a step."""

    whole: Columns
    columns: Columns  # their local parts
    gradient_pointers: list[int]
    present: list[bool] | None  # which members those are, if not all


class Watch:
    """Holds no state but the counts, and no gradient, so whoever drops or offloads one really frees it."""

    def __init__(self, members: list[Member], takes_gradient: bool, allows_rest: bool) -> None:
        """To rest is to have no gradient in a step, as an expert or a dropped layer may."""
        self._members = members
        self._params = [member.param for member in members]
        self._takes_gradient = takes_gradient
        self._allows_rest = allows_rest
        self._is_sharded = members[0].sharding is not None
        keys = {STEP_COLUMN: "step"}
        for stored in members[0].stored:
            keys |= {column: key for column, key in enumerate((stored.key, stored.extra_key), stored.column) if key}
        self._getters = {column: itemgetter(key) for column, key in keys.items()}
        self._has_looked = False
        self._present: list[bool] | None = None

    def look(self, states: States) -> Seen | None:
        """None if anything changed but the gradients' addresses, and which members have one."""
        gradients = self._gradients()
        if not self._has_looked:
            self._remember(self._gather(states)[1], gradients)
        try:
            whole, columns = self._gather(states)
            if not self._is_unchanged(columns):
                return None
            if not self._takes_gradient:
                return Seen(whole, columns, [], None)
            present = None
            if not self._all_gradients.match(gradients):
                present = list(map(is_not, gradients, repeat(None)))
                gradients = list(compress(gradients, present))
                if not self._allows_rest or all(present) or not self._some_gradients(present).match(gradients):
                    return None
                whole = columns = {column: list(compress(items, present)) for column, items in columns.items()}
            pointers = list(map(_data_ptr, gradients)) if self._has_addresses else []
            if _any_freed(gradients, pointers):
                return None
            return Seen(whole, columns | {GRADIENT_COLUMN: gradients}, pointers, present)
        except (AttributeError, KeyError, RuntimeError, TypeError):  # something is missing, sparse or no tensor
            return None

    def resting(self, states: States) -> list[torch.Tensor]:
        """The parameters without a gradient that a new roster may keep in their places."""
        if not (self._allows_rest and self._takes_gradient) or self.look(states) is None:
            return []
        expected = zip(self._params, self._all_gradients.expected, strict=True)
        return [param for param, layout in expected if param.grad is None and layout == _layout(param.detach())]

    def _gradients(self) -> list[Any]:
        if not self._takes_gradient:
            return []
        return list(map(Member.local_gradient, self._members) if self._is_sharded else map(_gradient, self._params))

    def _gather(self, states: States) -> tuple[Columns, Columns]:
        entries: list[Any] = list(map(states.get, self._params))
        whole = {0: self._params} | {column: list(map(get, entries)) for column, get in self._getters.items()}
        return whole, {c: list(map(shards.local, items)) for c, items in whole.items()} if self._is_sharded else whole

    def _remember(self, columns: Columns, gradients: list[Any]) -> None:
        gradients = [param.detach() if g is None else g for param, g in zip(self._params, gradients, strict=False)]
        self._has_addresses = all(map(layouts.has_address, _joined(columns) + gradients))
        # While a count's eight bytes are held, its address is all that needs checking.
        self._counts = [count.untyped_storage() for count in columns[STEP_COLUMN] if self._has_addresses]
        self._pointers = self._addresses(columns)
        self._held = _Layouts.of(self._laid_out(columns), self._has_addresses)
        self._all_gradients = _Layouts.of(gradients, self._has_addresses)
        self._has_looked = True

    def _addresses(self, columns: Columns) -> list[int]:
        return list(map(_data_ptr, _joined(columns))) if self._has_addresses else []

    def _laid_out(self, columns: Columns) -> list[torch.Tensor]:
        return _joined(columns, STEP_COLUMN if self._has_addresses else None)

    def _is_unchanged(self, columns: Columns) -> bool:
        return self._addresses(columns) == self._pointers and self._held.match(self._laid_out(columns))

    def _some_gradients(self, present: list[bool]) -> _Layouts:
        if present != self._present:
            expected = list(compress(self._all_gradients.expected, present))
            self._present, self._present_gradients = present, _Layouts(expected, self._has_addresses)
        return self._present_gradients


def _joined(columns: Columns, without: int | None = None) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for column, items in columns.items():
        if column != without:
            tensors += items
    return tensors


def _any_freed(gradients: list[torch.Tensor], pointers: list[int]) -> bool:
    if not pointers or min(pointers) >= _SUSPICIOUSLY_LOW or (0 not in pointers and not any(map(_offset, gradients))):
        return False
    places = zip(gradients, pointers, strict=True)
    return any(pointer == _offset(g) * g.element_size() and layouts.has_lost_storage(g) for g, pointer in places)
