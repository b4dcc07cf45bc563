"""Finds the name that a user probably meant."""

import difflib
import re
from collections.abc import Collection

_IN_FULL = {"learningrate": "lr", "epsilon": "eps"}
_SHORTEST = 4  # one letter away from a shorter name is simply another name


def near_miss(given: str, names: Collection[str]) -> str | None:
    """The name that `given` is, but for case, separators and one slip. Users' own keys are further away."""
    letters = _letters(given)
    by_letters = {_letters(name): name for name in names}
    if same := by_letters.get(letters) or by_letters.get(_IN_FULL.get(letters, letters)):
        return same
    return next((name for other, name in by_letters.items() if _is_one_slip(letters, other)), None)


def nearest(given: str, names: Collection[str]) -> str | None:
    """The name most like `given`, which is known to be wrong, so that a looser likeness will do."""
    return near_miss(given, names) or next(iter(difflib.get_close_matches(given, names, 1)), None)


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _is_one_slip(given: str, name: str) -> bool:
    """Whether a letter after the first was added, left out, changed, or swapped with the next."""
    if len(name) < _SHORTEST or given[:1] != name[0]:
        return False
    while given and given[:1] == name[:1]:
        given, name = given[1:], name[1:]
    is_swap = given[:2] == name[:2][::-1] and given[2:] == name[2:]
    return given[1:] in (name, name[1:]) or given == name[1:] or is_swap
