"""An author's name as a symbol, in plain text and in LaTeX."""

import re
import unicodedata
from dataclasses import dataclass

_GREEK = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi omega
    Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega
"""
_COMMANDS = {word: f"\\{word}" for word in _GREEK.split()}
_COMMANDS |= dict.fromkeys(("lambd", "lamda", "lambda_"), r"\lambda") | {"eps": r"\epsilon", "Lamda": r"\Lambda"}
_MOST_PRIMES = 3


@dataclass(frozen=True)
class Label:
    name: str
    version: int = 0  # tells apart the values that had one name
    time: str = ""  # "t-1", "t", "old" or "new"

    @property
    def width(self) -> int:
        """Roughly, in characters, once it is typeset."""
        is_word = _split(self.name)[0].startswith(r"\mathrm")
        return (len(self.name) if is_word else 2) + (len(self.time) + 1) // 2

    def text(self, turn: str = "") -> str:
        version = "'" * self.version if self.version <= _MOST_PRIMES else f"'{self.version}"
        return self.name + version + "".join(f"[{index}]" for index in (self.time, turn) if index)

    def latex(self, turn: str = "") -> str:
        base, below = _split(self.name)
        below += [rf"\mathrm{{{self.time}}}" if self.time in ("old", "new") else self.time] * bool(self.time)
        above = r"\prime" * self.version if self.version <= _MOST_PRIMES else rf"\prime {self.version}"
        above += rf"\,({turn})" if above and turn else f"({turn})" * bool(turn)
        return base + f"_{{{','.join(below)}}}" * bool(below) + f"^{{{above}}}" * bool(above)


def _split(name: str) -> tuple[str, list[str]]:
    """`beta1` and `β1` are a letter with a subscript; `exp_avg` is a word."""
    head, tail = re.fullmatch(r"([^\W\d_]*)_?(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    if len(head) == 1 and not head.isascii():
        words = unicodedata.name(head, "").split()
        head = (words[-1].title() if head.isupper() else words[-1].lower()) if words[:1] == ["GREEK"] else head
    letter = _COMMANDS.get(head) or (head if len(head) == 1 and head.isascii() else None)
    if letter is None:
        return upright(name), []
    return letter, [tail if tail.isascii() and tail.isdigit() else upright(tail)] * bool(tail)


def upright(text: str) -> str:
    """Any text, for math mode, in ASCII and with nothing that TeX would obey."""
    return rf"\mathrm{{{''.join(map(_character, text))}}}"


def _character(character: str) -> str:
    if character.isascii() and (character.isalnum() or character in "()[],.=+-'/:"):
        return character
    if character in "_ ":
        return "\\" + character
    word = unicodedata.name(character, "?").split()
    if word[0] == "GREEK" and (command := _COMMANDS.get(word[-1].title() if character.isupper() else word[-1].lower())):
        return f"{{{command}}}"
    base = unicodedata.normalize("NFKD", character)[0]
    return base if base.isascii() and base.isalpha() else f"[{ord(character):X}]"
