"""Reads the manual's pages, and runs one as its reader would.

A `python` block is run; one with `title="name.py"` is saved under that name, as is such a `py` block, which
the page's commands then read. A `py` block without a title is a fragment, which runs in a program of fragments.py.
In a `console` block each `$ optdsl` line is run, and must print what follows it, where `...` stands for anything.
"""

import re
import shlex
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from tests.cli.running import optdsl

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^( *)```(\w*)(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
_COMMAND = re.compile(r"^\$ optdsl (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_SMALLER = {"compare": ["--steps", "3"], "bench": ["--layers", "1", "--width", "16"]}


@dataclass(frozen=True)
class Block:
    language: str
    title: str | None
    heading: str
    line: int
    text: str

    @property
    def is_fragment(self):
        return self.language == "py" and not self.title

    @property
    def commands(self):
        """Each command's arguments, and what it must print."""
        return _COMMAND.findall(self.text) if self.language == "console" else []


def blocks(text):
    for found in _FENCE.finditer(text):
        title = re.search(r'title="([^"]+)"', found[3])
        above = text[: found.start()]
        heading = ["", *_headings(above)][-1]
        yield Block(found[2], title and title[1], heading, above.count("\n") + 1, textwrap.dedent(found[4]))


def has_code(text):
    """Whether `run_page` finds anything to run."""
    return any(block.language == "python" or block.commands for block in blocks(text))


def run_page(name, text, monkeypatch, folder):
    if not has_code(text):
        raise ValueError(f"{name} has nothing to run")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    module = ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # where pickle looks for the page's classes
    try:
        for block in blocks(text):
            if block.title:
                (folder / block.title).parent.mkdir(parents=True, exist_ok=True)
                (folder / block.title).write_text(block.text, encoding="utf-8")
            if block.language == "python":
                file = folder / f"{name}-line-{block.line}"  # `@rule` reads its source
                file.write_text(block.text, encoding="utf-8")
                exec(compile(block.text, file, "exec"), vars(module))
            for command, expected in block.commands:
                _run_command(shlex.split(command, comments=True), expected)
    finally:  # another page may build a package of the same name
        for key, loaded in list(sys.modules.items()):
            if isinstance(loaded, ModuleType) and str(vars(loaded).get("__file__")).startswith(str(folder)):
                del sys.modules[key]


def _run_command(arguments, expected):
    outcome = optdsl(*arguments, *_SMALLER.get(arguments[0], []), merged=True)
    assert outcome.status == int(": error: " in expected), outcome.out
    lines = [
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in expected.strip("\n").splitlines()
    ]
    is_shown = not lines or re.fullmatch("".join(lines), outcome.out.rstrip("\n") + "\n")
    assert is_shown, f"optdsl {shlex.join(arguments)} printed:\n{outcome.out}\nbut the page has:\n{expected}"


def prose(text):
    return _FENCE.sub("", text)


def _headings(text):
    return re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)


def anchors(text):
    """As GitHub makes them from headings."""
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in _headings(text)}


def broken_links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page.read_text(encoding="utf-8")))):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        if re.match(r"\w+:", target):
            continue
        if not file.exists() or (anchor and anchor not in anchors(file.read_text(encoding="utf-8"))):
            yield target
