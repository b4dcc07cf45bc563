"""The tutorial from its first command to its last, and the demo."""

import re

from examples import demo
from tests.docs.pages import ROOT, run_page


def test_the_tutorial_ends_in_training_on_a_fused_kernel(monkeypatch, tmp_path, capsys):
    run_page("tutorial.md", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), monkeypatch, tmp_path)
    assert capsys.readouterr().out.startswith("{'c'}\n")
    assert (tmp_path / "compare.png").exists()


def test_the_demo_learns_and_agrees_with_torch(capsys):
    demo.train(steps=4)
    out = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"held-out loss (.*)", out))
    assert last < first - 0.5
    assert "Back end used: c." in out and len(re.findall(r"AdamW.* \d+\.\d\d ms", out)) == 3
    assert float(out.rpartition("torch's weights:")[2]) < 1e-6
