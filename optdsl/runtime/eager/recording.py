"""Records the torch calls of an elementwise update once, and repeats them in place on many tensors.

A generated function is pure: each operation makes a tensor, and the results are copied back. The replay makes the same
calls, and so gives the same bits. But it leaves out those whose result is not used, keeps its temporaries in a few
buffers, and writes a result straight into its tensor if nothing needs the old value any more.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optdsl.runtime.eager.batches import SMALL
from optdsl.runtime.eager.cohorts import Layout


def _copy(source: Tensor, out: Tensor) -> None:
    out.copy_(source)


_UNARY = ("abs", "cos", "exp", "log", "logical_not", "neg", "sigmoid", "sign", "sqrt", "tanh")
_BINARY = ("add", "sub", "mul", "div", "pow", "atan2", "minimum", "maximum", "eq", "ne", "lt", "le", "gt", "ge")
_CASTS = ("to", "float", "bfloat16", "clone")
# By the name under which torch reports a call: the same operation with `out`.
_WITH_OUT: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in (*_UNARY, *_BINARY, "where")},
    **{"__eq__": torch.eq, "__and__": torch.bitwise_and, "__or__": torch.bitwise_or, "__rsub__": torch.sub},
}
# For many tensors these loop in C++, at a third of the cost of a call from Python.
_IN_PLACE_ON_LISTS = {
    getattr(torch, name): getattr(torch, f"_foreach_{name}_") for name in ("add", "sub", "mul", "div")
}


class NotRepeatableError(Exception):
    """An update made a call that the replay does not know."""


class _Call(NamedTuple):
    """An operation on values, which are numbered."""

    function: Callable[..., Any]
    operands: list[int]
    result: int


class _Traced(Tensor):
    """A tensor of one element that notes what is computed from it."""

    recording: "Recording"
    number: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        traced = next((each for each in args if type(each) is cls), None)
        if traced is None:
            raise NotRepeatableError(func.__name__)
        return traced.recording.note(func, args, kwargs or {})


@dataclass
class Recording:
    """The calls of one update, in order."""

    values: list[Any] = field(default_factory=list)  # constants, and a sample of each traced tensor
    inputs: list[int] = field(default_factory=list)
    calls: list[_Call] = field(default_factory=list)
    stores: dict[int, int] = field(default_factory=dict)  # the value that an input gets

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The next input, to give to the update in the place of tensors like this one."""
        self.inputs.append(len(self.values))
        return self._traced(torch.ones(1, dtype=tensor.dtype, device=tensor.device))

    def _traced(self, sample: Tensor) -> Tensor:
        traced = sample.as_subclass(_Traced)
        traced.recording, traced.number = self, self._number(sample)
        return traced

    def _number(self, value: Any) -> int:
        if type(value) is _Traced:
            return value.number
        self.values.append(value)
        return len(self.values) - 1

    def note(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, samples = function.__name__, [self.values[a.number] if type(a) is _Traced else a for a in args]
        if name == "__get__":  # of the dtype or the like
            return function(*samples)
        if name == "copy_" and type(args[0]) is _Traced and args[0].number in self.inputs:
            self.stores[args[0].number] = self._number(args[1])
            return args[0]
        if kwargs or not (name in _WITH_OUT or name in _CASTS):
            raise NotRepeatableError(name)
        result = function(*samples)
        is_times_one = name == "mul" and type(args[1]) is float and args[1] == 1 and result.dtype is samples[0].dtype
        if result is samples[0] or is_times_one:
            return args[0]
        operands = args[:1] if name in _CASTS else args[::-1] if name == "__rsub__" else args
        (dtype, *_) = (sample.dtype for sample in samples if isinstance(sample, Tensor))
        if name != "pow" and dtype in (torch.float32, torch.float64):  # or torch would convert numbers in every call
            operands = [torch.tensor(x, dtype=dtype, device=result.device) if type(x) is float else x for x in operands]
        numbers = list(map(self._number, operands))
        self.calls.append(_Call(_WITH_OUT.get(name, _copy), numbers, len(self.values)))
        return self._traced(result)


class Replay:
    """The calls of a recording that lead to its stores, each with a place for its result."""

    def __init__(self, recording: Recording) -> None:
        self._values, self._inputs = recording.values, recording.inputs
        calls = _needed(recording.calls, recording.stores.values())
        last_use = {number: index for index, call in enumerate(calls) for number in call.operands}
        last_use |= dict.fromkeys(recording.stores.values(), len(calls))
        homes = _homes(calls, recording.stores, last_use)
        places: dict[int, int] = {}  # a place has the number of the first value that it holds
        self._buffers: list[int] = []
        free: list[int] = []
        for index, (_, operands, result) in enumerate(calls):
            ended = {places[n] for n in operands if last_use[n] == index and places.get(n) in self._buffers}
            free += sorted(ended)
            home = homes.get(result)
            fitting = [home] if home is not None and last_use.get(home, -1) <= index else []
            fitting += reversed(free)
            dtype = self._values[result].dtype
            places[result] = place = next((each for each in fitting if self._values[each].dtype is dtype), result)
            if place == result:
                self._buffers.append(place)
            elif place in free:
                free.remove(place)
        calls += [_Call(_copy, [value], to) for to, value in recording.stores.items() if places.get(value) != to]
        self._steps = [
            _Call(function, [places.get(n, n) for n in operands], places.get(result, result))
            for function, operands, result in calls
        ]
        self._memory: dict[int, Tensor] = {}  # of the buffers; fresh pages would cost more than the arithmetic

    def __len__(self) -> int:
        return len(self._steps)

    def run(self, layout: Layout, columns: Iterable[Sequence[Tensor]]) -> None:
        """Update tensors of one shape, which do not overlap. There is a column of them for each stand-in."""
        columns, size = list(columns), layout[0].numel()
        count = len(columns[0])
        height = max(min(count, SMALL // size), 1)  # so many go through each call before the next
        values: list[Sequence[Any]] = [[value] * height for value in self._values]
        for place in self._buffers:
            if place not in self._memory or len(self._memory[place]) < height * size:
                self._memory[place] = self._values[place].new_empty(height * size)
            values[place] = [self._memory[place].as_strided(*layout, row * size) for row in range(height)]
        for start in range(0, count, height):
            for place, column in zip(self._inputs, columns, strict=True):
                values[place] = column[start : start + height]
            if count - start < height:
                values = [each[: count - start] for each in values]
            for function, operands, place in self._steps:
                if height > 1 and operands[0] == place and function in _IN_PLACE_ON_LISTS:
                    _IN_PLACE_ON_LISTS[function](values[place], values[operands[1]])
                else:
                    for out, *tensors in zip(values[place], *map(values.__getitem__, operands), strict=True):
                        function(*tensors, out=out)


def _needed(calls: list[_Call], results: Iterable[int]) -> list[_Call]:
    wanted = set(results)
    for call in reversed(calls):
        if call.result in wanted:
            wanted.update(call.operands)
    return [call for call in calls if call.result in wanted]


def _homes(calls: list[_Call], stores: dict[int, int], last_use: dict[int, int]) -> dict[int, int]:
    """The input that each value would best be written to: a result's own, and that of one line of values before it."""
    homes, computed = {value: to for to, value in stores.items()}, {call.result for call in calls}
    for index, (_, operands, result) in reversed(list(enumerate(calls))):
        if result in homes and (ending := [n for n in operands if n in computed and last_use[n] == index]):
            homes[ending[0]] = homes[result]
    return homes
