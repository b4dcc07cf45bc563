"""The examples and the manual's code for wrappers and the functional form."""

import re
from pathlib import Path

import pytest
from matplotlib.image import imread

from examples import digits, learn_lr
from tests.wrappers.helpers import assert_same


def test_digits_learns_and_resumes_exactly(tmp_path):
    resumed = digits.main(["--epochs", "3", "--output", str(tmp_path)])
    training_set, test_set = digits.load_data()
    unbroken = digits.Run(training_set, epochs=3)
    unbroken.train(until=unbroken.total_steps)
    assert resumed.history == unbroken.history
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.accuracy(test_set) > 0.8
    assert imread(tmp_path / "digits.png").std() > 0


def test_the_learned_rate_trains_better():
    (first_lr, first_loss), *_, (last_lr, last_loss) = learn_lr.main(["--rounds", "10", "--steps", "8"])
    assert last_lr > 5 * first_lr
    assert last_loss < 0.7 * first_loss


@pytest.mark.parametrize("page", ["wrappers.md", "functional.md"])
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    blocks, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    assert blocks
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        exec(block, names)
