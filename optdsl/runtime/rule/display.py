"""Shows a rule's class as mathematics in a notebook, from the file that its build left beside it."""

from contextlib import suppress
from importlib import resources
from types import MethodType
from typing import Any


def _latex(cls: Any) -> str | None:
    with suppress(OSError):  # then the notebook shows the class's plain repr
        text = resources.files(cls._rule.package).joinpath("mathematics.tex").read_text(encoding="utf-8")
        return "$$" + text.partition("\n")[2].strip() + "$$"
    return None


class ClassLatex:
    """A `_repr_latex_` that only the class has, so that an optimizer still displays its parameter groups."""

    def __get__(self, instance: object, owner: type) -> MethodType | None:
        return MethodType(_latex, owner) if instance is None and hasattr(owner, "_rule") else None
