"""The manual's code runs, its links lead somewhere, and what is generated in it is current."""

import click
import pytest

from optdsl.cli.commands import optdsl
from optdsl.report.catalogue import catalogue_page
from tests.docs.pages import PAGES, ROOT, broken_links, run_page


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "tutorial"], ids=lambda page: page.name)
def test_the_code_runs(page, monkeypatch, tmp_path):
    run_page(page.name, page.read_text(encoding="utf-8"), monkeypatch, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_local_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_the_catalogue_is_what_the_specs_generate():
    is_current = (ROOT / "docs/catalogue.md").read_text(encoding="utf-8") == catalogue_page()
    assert is_current, "docs/catalogue.md is stale: run `make docs`"


@pytest.mark.parametrize("name", optdsl.commands)
def test_every_command_and_option_is_described(name):
    section = (ROOT / "docs/commands.md").read_text(encoding="utf-8").split(f"\n## {name}\n")[1].split("\n## ")[0]
    options = [flag for own in optdsl.commands[name].params if isinstance(own, click.Option) for flag in own.opts]
    assert [flag for flag in options if f"`{flag}" not in section] == []


@pytest.mark.parametrize(
    "text",
    [
        "```python\nx = 1\n```\n\n- Then:\n  ```python\n  assert x == 2\n  ```\n",
        "```console\n$ optdsl new Mine\nWrote yours.py...\n...\n```\n",
        "```console\n$ optdsl check missing.py\n```\n",
    ],
)
def test_a_wrong_page_fails(text, monkeypatch, tmp_path):
    with pytest.raises(AssertionError):
        run_page("wrong.md", text, monkeypatch, tmp_path)


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](#a-title) [b](page.md#other) [c](gone.md)\n")
    assert list(broken_links(page)) == ["page.md#other", "gone.md"]
