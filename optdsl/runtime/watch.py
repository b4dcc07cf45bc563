"""Notices, before every launch, that a bucket's tensors are no longer what its tables describe."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch

from optdsl.runtime import layouts, shards
from optdsl.runtime.members import Member
from optdsl.runtime.runner import GRADIENT_COLUMN, STEP_COLUMN, Columns

States = Mapping[torch.Tensor, dict[str, Any]]

_gradient = attrgetter("grad")
_data_ptr = torch.Tensor.data_ptr
# A freed storage's address is null, so a view into it has an address no larger than its offset.
_SUSPICIOUSLY_LOW = 1 << 40


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _quick_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's guards compare all of `_layout` in C++. They are private, so they may only ever confirm."""
    with suppress(Exception):
        guards: Any = torch._C._dynamo.guards
        check: Callable[..., bool] = guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        return check
    return lambda *tensors: False


class Watch:
    """Holds no state and no gradient, so whoever drops or offloads one really frees it."""

    def __init__(self, members: list[Member], takes_gradient: bool, *, for_kernel: bool) -> None:
        self._members = members
        self._params = [member.param for member in members]
        self._takes_gradient = takes_gradient
        self._for_kernel = for_kernel
        self._is_sharded = members[0].sharding is not None
        keys = {STEP_COLUMN: "step"}
        for stored in members[0].stored:
            keys |= {c: key for c, key in enumerate((stored.key, stored.extra_key), stored.column) if key}
        self._getters = {column: itemgetter(key) for column, key in keys.items()}
        self._layouts: list[tuple[Any, ...]] = []
        self._pointers: list[int] = []

    def look(self, states: States) -> tuple[Columns, Columns, list[int]] | None:
        """The tensors, their local parts and the gradients' addresses; None if anything but those addresses changed."""
        try:
            entries: list[Any] = list(map(states.get, self._params))
            whole = {0: self._params} | {column: list(map(get, entries)) for column, get in self._getters.items()}
            columns = {c: list(map(shards.local, ts)) for c, ts in whole.items()} if self._is_sharded else dict(whole)
            tensors = list(chain.from_iterable(columns.values()))
            pointers = list(map(_data_ptr, tensors)) if self._for_kernel else []
            if self._takes_gradient:
                gradients = (
                    map(Member.local_gradient, self._members) if self._is_sharded else map(_gradient, self._params)
                )
                columns[GRADIENT_COLUMN] = list(gradients)
                tensors += columns[GRADIENT_COLUMN]
            if not self._layouts:
                self._layouts, self._pointers = list(map(_layout, tensors)), pointers
                self._check = _quick_check(tensors) if self._for_kernel else lambda *tensors: False
            elif pointers != self._pointers or not self._is_unchanged(tensors):
                return None
            return whole, columns, self._gradient_pointers(columns.get(GRADIENT_COLUMN, []), tensors)
        except (AttributeError, KeyError, RuntimeError, TypeError):  # something is missing, sparse, freed or no tensor
            if not self._layouts:
                raise
            return None

    def _is_unchanged(self, tensors: list[torch.Tensor]) -> bool:
        if self._check(*tensors):
            return True
        if list(map(_layout, tensors)) != self._layouts:
            return False
        if self._for_kernel:  # the guards also mind `requires_grad`, autocast and inference mode
            self._check = _quick_check(tensors)
        return True

    def _gradient_pointers(self, gradients: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[int]:
        pointers = list(map(_data_ptr, gradients)) if self._for_kernel else []
        suspects = [] if self._for_kernel else tensors
        if pointers and min(pointers) < _SUSPICIOUSLY_LOW:
            suspects = [g for g, pointer in zip(gradients, pointers, strict=True) if pointer < _SUSPICIOUSLY_LOW]
        if any(map(layouts.has_lost_storage, suspects)):
            raise RuntimeError("a tensor's storage was freed")
        return pointers
