"""Splits a rule's docstring into its summary, its arguments and its reference."""

import re
import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Docstring:
    summary: str
    arguments: dict[str, str]
    reference: str


def read_docstring(text: str) -> Docstring:
    opening, *rest = re.split(r"^(\w+):$", text, flags=re.MULTILINE)
    sections = {title: textwrap.dedent(body).strip() for title, body in zip(rest[::2], rest[1::2], strict=True)}
    entries = re.findall(r"^(\w+): (.*(?:\n .*)*)", sections.get("Args", ""), re.MULTILINE)
    return Docstring(
        summary=_one_line(opening.partition("\n\n")[0]),
        arguments={name: _one_line(meaning) for name, meaning in entries},
        reference=_one_line(sections.get("Reference", "")),
    )


def _one_line(text: str) -> str:
    return " ".join(text.split())
