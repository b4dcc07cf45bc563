"""Finds the live instances of other libraries' classes, without importing those libraries."""

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any


class Instances:
    """The live instances of some classes. The heap is searched only when their number may have changed."""

    def __init__(self, *names: tuple[str, str]) -> None:
        self._names = names
        self._counts: list[int] = []
        self._found: list[weakref.ref[Any]] = []

    def _classes(self) -> list[type]:
        # A module that nobody has imported has no instances.
        classes = [getattr(sys.modules[module], name) for module, name in self._names if module in sys.modules]
        for each in classes:
            classes += each.__subclasses__()
        return classes

    def __iter__(self) -> Iterator[Any]:
        classes = self._classes()
        counts = list(map(sys.getrefcount, classes))  # every instance refers to its class
        if counts != self._counts or any(found() is None for found in self._found):
            self._found = [weakref.ref(each) for each in gc.get_referrers(*classes) if type(each) in classes]
            self._counts = counts
        return (instance for found in self._found if (instance := found()) is not None)
