"""Turns torch code that only multiplies into calls on scratch, by running it on stand-ins for its matrices."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.backend import products
from optdsl.runtime.backend.products import Kernel, Product
from optdsl.runtime.backend.runner import Call
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.widths import Widths

ALIGNMENT = 512  # bytes, as torch's allocator for a GPU aligns


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Matrix(NamedTuple):
    """A stand-in for a stack of matrices."""

    number: int  # of the memory that it is in
    shape: Shape
    dtype: torch.dtype
    is_flipped: bool = False  # it is the transpose of what that memory holds

    @property
    def mT(self) -> "_Matrix":  # noqa: N802
        return _Matrix(self.number, (*self.shape[:-2], *self.shape[:-3:-1]), self.dtype, not self.is_flipped)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Recording:
    """Takes the place of a Frame, and notes what the code computes."""

    def __init__(self, widths: Widths) -> None:
        self.values: dict[str, Any] = {}
        self.state: dict[str, Any] = {}
        self.new: dict[str, Any] = {}
        self._widths = widths
        self._places: list[Tensor | None] = []  # by number; None for a temporary
        self._steps: list[tuple[_Matrix, Product | _Matrix]] = []  # each result, of a product or of a copy
        self._offsets: dict[int, int] = {}

    def stand_in(self, place: Tensor) -> _Matrix:
        is_flipped = products.lies_transposed(place)
        self._places.append(place.mT if is_flipped else place)
        return _Matrix(len(self._places) - 1, tuple(place.shape), place.dtype, is_flipped)

    def _result(self, step: Product | _Matrix, dtype: torch.dtype, is_flipped: bool) -> _Matrix:
        self._places.append(None)
        self._steps.append((_Matrix(len(self._places) - 1, step.shape, dtype, is_flipped), step))
        return self._steps[-1][0]

    def product(self, y: _Matrix, z: _Matrix, **terms: Any) -> _Matrix:
        return self._multiply(Product(y, z, **terms))

    def _multiply(self, product: Product) -> _Matrix:
        return self._result(product, product.dtype, product.follows_addend)

    def narrow(self, x: _Matrix, width: str = "narrow") -> _Matrix:
        dtype = getattr(self._widths, width)
        return x if x.dtype is dtype else self._result(x, dtype, x.is_flipped)

    def spread(self, x: _Matrix, domain: str) -> _Matrix:
        return x

    def deliver(self, places: dict[str, Tensor], states: dict[str, Tensor]) -> None:
        """End the recording: the values go to their `places` in scratch, and the new state replaces the old."""
        olds = {name: self.state.get(name) or self.stand_in(place) for name, place in states.items()}
        # What is only passed on may be overwritten before it has arrived.
        news = {
            name: x if self._places[x.number] is None else self._copy(x) for name in states if (x := self.new[name])
        }
        for key in sorted(places, key=lambda key: isinstance(self.values[key], Product)):
            result, place = self.values[key], places[key]
            result = self._multiply(result) if isinstance(result, Product) else result
            if self._places[result.number] is None and (result.shape, result.dtype) == (place.shape, place.dtype):
                self._places[result.number] = place.mT if result.is_flipped else place
            else:
                self._steps.append((self.stand_in(place), result))
        for name, new in news.items():
            if self._can_accumulate(olds[name], new):
                self._places[new.number] = self._places[olds[name].number]
            else:
                self._steps.append((olds[name], new))

    def _copy(self, x: _Matrix) -> _Matrix:
        return self._result(x, x.dtype, x.is_flipped)

    def _can_accumulate(self, old: _Matrix, new: _Matrix) -> bool:
        """Whether `new` is a product's sum with `old`, and nothing else reads `old` in that call or after it."""
        reads = [(result, step) for result, step in self._steps for x in _operands(step) if x.number == old.number]
        if not reads or self._places[new.number] is not None or new[1:] != old[1:]:
            return False
        result, step = reads[-1]
        is_sum = result == new and isinstance(step, Product) and step.addend == old
        return is_sum and not any(result == new for result, _ in reads[:-1])

    def lay_out(self) -> int:
        """Place the temporaries, each where one of its size is no longer needed. Returns the bytes that they take."""
        last_uses = {x.number: index for index, (_, step) in enumerate(self._steps) for x in _operands(step)}
        free: dict[int, list[int]] = {}
        end = 0
        for index, (result, step) in enumerate(self._steps):
            if self._places[result.number] is None:
                if not free.get(result.size):
                    free[result.size], end = [end], end + aligned(result.size)
                self._offsets[result.number] = free[result.size].pop()
            for number, size in {x.number: x.size for x in _operands(step)}.items():
                if number in self._offsets and last_uses[number] == index:
                    free[size].append(self._offsets[number])
        return end

    def bind(self, room: Tensor, kernel: Kernel | None, is_guarded: bool) -> list[Call]:
        """The calls, with the temporaries in the bytes of `room`."""

        def real(x: Any) -> Any:
            if not isinstance(x, _Matrix):
                return x
            if (place := self._places[x.number]) is None:
                place = room.narrow(0, self._offsets[x.number], x.size).view(x.dtype)
                place = place.view((x.mT if x.is_flipped else x).shape)
            return place.mT if x.is_flipped else place

        calls: list[Call] = []
        for result, step in self._steps:
            if isinstance(step, _Matrix):
                calls.append(partial(real(result).copy_, real(step)))
            else:
                product, out = Product(*map(real, step)), real(result)
                calls += products.bind(product, out, kernel, is_guarded)
        return calls


def _operands(step: Product | _Matrix) -> list[_Matrix]:
    return [step] if isinstance(step, _Matrix) else [x for x in step if isinstance(x, _Matrix)]
