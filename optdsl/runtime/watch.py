"""Notices, before every launch, that a bucket's tensors are no longer what its tables describe."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import attrgetter, itemgetter
from typing import Any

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


class Watch:
    """Holds no state but the counts, and no gradient, so whoever drops or offloads one really frees it."""

    def __init__(self, members: list[Member], takes_gradient: bool) -> None:
        self._members = members
        self._params = [member.param for member in members]
        self._takes_gradient = takes_gradient
        self._is_sharded = members[0].sharding is not None
        keys = {STEP_COLUMN: "step"}
        for stored in members[0].stored:
            keys |= {column: key for column, key in enumerate((stored.key, stored.extra_key), stored.column) if key}
        self._getters = {column: itemgetter(key) for column, key in keys.items()}
        self._layouts: list[tuple[Any, ...]] = []
        self._pointers: list[int] = []
        self._has_addresses = False
        self._confirm: Callable[..., bool] = _cannot_confirm

    def look(self, states: States) -> tuple[Columns, Columns, list[int]] | None:
        """The tensors, their local parts and the gradients' addresses; None if anything but those addresses changed."""
        if not self._layouts:
            self._remember(self._gather(states)[1])
        try:
            whole, columns = self._gather(states)
            if not self._has_addresses:
                return (whole, columns, []) if list(map(_layout, _joined(columns))) == self._layouts else None
            tensors = _joined(columns, STEP_COLUMN)
            if self._addresses(columns) != self._pointers or not self._has_same_layouts(tensors):
                return None
            gradients = columns.get(GRADIENT_COLUMN, [])
            pointers = list(map(_data_ptr, gradients))
            return None if _any_freed(gradients, pointers) else (whole, columns, pointers)
        except (AttributeError, KeyError, RuntimeError, TypeError):  # something is missing, sparse or no tensor
            return None

    def _gather(self, states: States) -> tuple[Columns, Columns]:
        entries: list[Any] = list(map(states.get, self._params))
        whole = {0: self._params} | {column: list(map(get, entries)) for column, get in self._getters.items()}
        columns = {c: list(map(shards.local, items)) for c, items in whole.items()} if self._is_sharded else dict(whole)
        if self._takes_gradient and self._is_sharded:
            columns[GRADIENT_COLUMN] = list(map(Member.local_gradient, self._members))
        elif self._takes_gradient:
            columns[GRADIENT_COLUMN] = list(map(_gradient, self._params))
        return whole, columns

    def _remember(self, columns: Columns) -> None:
        self._has_addresses = all(map(layouts.has_address, _joined(columns)))
        tensors = _joined(columns, STEP_COLUMN if self._has_addresses else None)
        self._layouts = list(map(_layout, tensors))
        if self._has_addresses:
            self._pointers, self._confirm = self._addresses(columns), _quick_check(tensors)
            # While a count's eight bytes are held, its address is all that needs checking.
            self._counts = [count.untyped_storage() for count in columns[STEP_COLUMN]]

    def _addresses(self, columns: Columns) -> list[int]:
        return list(map(_data_ptr, _joined(columns, GRADIENT_COLUMN)))

    def _has_same_layouts(self, tensors: list[torch.Tensor]) -> bool:
        if self._confirm(*tensors):
            return True
        if list(map(_layout, tensors)) != self._layouts:
            return False
        self._confirm = _quick_check(tensors)  # the guards also mind `requires_grad`, autocast and inference mode
        return True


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
