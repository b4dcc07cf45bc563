"""`@rule` in a real Jupyter kernel."""

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

SETUP = """
import copy, pickle, torch
from optdsl.lang import rule, sign

def step_of(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    before, weight.grad = weight.item(), torch.full_like(weight, 2.0)
    optimizer.step()
    return weight.item() - before

def weights():
    return [torch.zeros(1, requires_grad=True)]
"""

CELL = """
%time pass
@rule
def Mine(p, g, *, lr=0.25):
    p = p - lr * {direction}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a cell, and returns its result by media type, or its error under "error"."""
    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        # With no folders to search, the kernel is this Python's own.
        manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), connection_file=str(folder / "kernel.json")
        )
        manager.start_kernel(cwd=folder)
    client = manager.client()

    def run(cell):
        shown = {}

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "execute_result":
                shown.update(content["data"])
            elif message["msg_type"] == "error":
                shown.update(error=f"{content['ename']}: {content['evalue']}")

        client.execute_interactive(cell, output_hook=collect, timeout=300)
        return shown

    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        assert run(SETUP) == {}
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_an_edited_cell_gives_a_new_rule_and_leaves_old_optimizers_alone(run):
    assert run(CELL.format(direction="g")) == {}
    assert run("old = Mine(weights()); step_of(old), old.backends_used") == {"text/plain": "(-0.5, {'c'})"}
    assert run(CELL.format(direction="sign(g)")) == {}
    assert run("step_of(Mine(weights())), step_of(old)") == {"text/plain": "(-0.25, -0.5)"}
    assert run("step_of(pickle.loads(pickle.dumps(Mine(weights()))))") == {"text/plain": "-0.25"}


def test_helpers_and_constants_of_other_cells_are_read_when_the_rule_is_defined(run):
    for scale, expected in ((3, "-1.5"), (5, "-2.5")):
        assert run(f"SCALE = {scale}\ndef scaled(x):\n    return SCALE * x") == {}
        assert run(CELL.format(direction="scaled(g)")) == {}
        assert run("step_of(Mine(weights(), backend='eager'))") == {"text/plain": expected}


def test_a_later_cell_adds_a_method(run):
    assert run(CELL.format(direction="g") + "old = Mine(weights(), backend='eager')") == {}
    assert run("@Mine.method\ndef halve(p):\n    p = p / 2") == {}
    cell = "new = Mine(weights(), backend='eager'); step_of(new); new.halve(); new.param_groups[0]['params'][0].item()"
    assert run(cell) == {"text/plain": "-0.25"}
    assert "make a new one" in run("old.halve()")["error"]
    assert run("step_of(old)") == {"text/plain": "-0.5"}
    assert r"\mathrm{halve():}" in run("Mine")["text/latex"]


def test_a_rule_displays_as_mathematics_and_an_optimizer_as_its_groups(run):
    latex = run(CELL.format(direction="g") + "Mine")["text/latex"]
    assert latex == "$$\\begin{aligned}\n& p_{t} = p_{t-1} - \\mathrm{lr} \\cdot g_{t}\n\\end{aligned}$$"
    assert r"\beta_{2} \cdot \mathrm{exp\_avg}_{t-1}" in run("from optdsl.optim import Lion; Lion")["text/latex"]
    shown = run("Lion(weights())")
    assert list(shown) == ["text/plain"] and "Parameter Group 0" in shown["text/plain"]


def test_a_fault_quotes_its_line_of_the_cell(run):
    error = run(CELL.format(direction="grad"))["error"]
    assert error.startswith("SpecError") and "unknown name 'grad'" in error and "4 |     p = p - lr * grad" in error
