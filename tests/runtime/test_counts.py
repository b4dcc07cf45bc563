"""A branch on the count skips its work, and gives what computing both sides would."""

# ruff: noqa: N802, N803, N806

import collections
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optdsl import optim
from optdsl.lang import Inferred, is_new, norm, qr, rule
from optdsl.runtime.backend import capture
from optdsl.runtime.step import counts as step_counts
from optdsl.runtime.step import stepper
from tests.catalogue.problem import start, train
from tests.support.same_bits import assert_same_bits
from tests.support.settings import soon

backends = pytest.mark.parametrize("backend", ["eager", "c"])


@rule
def Sometimes(p, g, step, Q: Inferred, *, lr=0.1, every=3):
    if is_new(Q) or step % every == 0:
        Q, _ = qr(g @ g.mT)
    p = p - lr * (Q @ g)


@rule
def Rarely(p, g, step, *, lr=0.1):
    if step % 3 == 1:
        g = g @ g.mT @ g / norm(g)
    p = p - lr * g


BATCHED = torch.ops.aten.bmm.default, torch.ops.aten.bmm.out


class Work(TorchDispatchMode):
    """Counts the matrices that go through each operation."""

    def __init__(self):
        super().__init__()
        self.matrices = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.linalg_qr.default, torch.ops.aten.mm.default, *BATCHED):
            self.matrices["qr" if "qr" in str(function) else "products"] += args[0].shape[:-2].numel()
        return function(*args, **(kwargs or {}))


def work_of(optimizer, steps, kind, missing=lambda step: ()):
    params, counts = optimizer.param_groups[0]["params"], []
    for step in steps:
        for index, p in enumerate(params):
            p.grad = None if index in missing(step) else torch.full_like(p, 0.5).triu()
        with Work() as work:
            optimizer.step()
        counts.append(work.matrices[kind])
    return counts


@backends
def test_products_run_only_in_their_steps(backend):
    assert work_of(Rarely(start([(4, 4)] * 2), backend=backend), range(7), "products") == [4, 0, 0, 4, 0, 0, 4]


@backends
def test_each_parameter_goes_by_its_own_count(backend):
    optimizer = Sometimes(start([(4, 4)] * 3), backend=backend)
    late = lambda step: {0: (1, 2), 1: (2,), 4: (0,)}.get(step, ())  # noqa: E731
    # Counts by step:  1 - -,  2 1 -,  3 2 1,  4 3 2,  - 4 3,  5 5 4,  6 6 5
    assert work_of(optimizer, range(7), "qr", late) == [1, 1, 2, 1, 1, 0, 2]


@backends
def test_a_new_period_a_written_count_and_a_load_are_followed(backend):
    optimizer = Sometimes(start([(4, 4)]), backend=backend)
    assert work_of(optimizer, range(4), "qr") == [1, 0, 1, 0]
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.param_groups[0]["every"] = 5
    assert work_of(optimizer, range(2), "qr") == [1, 0]
    next(iter(optimizer.state.values()))["step"].fill_(9)
    assert work_of(optimizer, range(2), "qr") == [1, 0]
    optimizer.load_state_dict(saved)
    assert work_of(optimizer, range(2), "qr") == [0, 1]


def test_a_period_prepares_nothing_after_its_first_turn(monkeypatch):
    optimizer = Sometimes(start([(4, 4)] * 2))
    train(optimizer, range(4))
    monkeypatch.setattr(stepper, "sort_into_buckets", None)
    assert work_of(optimizer, range(5), "qr") == [0, 2, 0, 0, 2]


@backends
@pytest.mark.parametrize("name", ["SOAP", "Shampoo", "Kron", "GaLore", "APOLLO", "Dion"])
def test_an_unknown_count_computes_both_sides_with_the_same_result(name, backend, monkeypatch):
    cls = getattr(optim, name)

    def run():
        return train(cls(start([(5, 5), (5, 5)]), backend=backend, **soon(cls)), range(7), gaps=True)

    known = run()
    monkeypatch.setattr(step_counts, "_count", lambda *_: None)
    torch.testing.assert_close(run(), known, rtol=1e-9, atol=1e-9)


def test_a_count_on_a_device_is_read_only_when_another_has_written_it(monkeypatch):
    expected, reads = train(Sometimes(start([(4, 4)]), backend="c"), range(7)), []
    monkeypatch.setattr(step_counts, "_is_on_host", lambda tensor: False)
    monkeypatch.setattr(step_counts, "float", lambda count: reads.append(count) or count.item(), raising=False)
    optimizer = Sometimes(start([(4, 4)]), backend="c")
    assert_same_bits(train(optimizer, range(7)), expected)
    assert not reads
    next(iter(optimizer.state.values()))["step"].fill_(2)
    assert work_of(optimizer, range(4), "qr") == [1, 0, 0, 1]
    assert len(reads) == 1


def test_capturing_a_decomposition_is_refused(monkeypatch):
    optimizer = Sometimes(start([(4, 4)]))
    before = copy.deepcopy(train(optimizer, range(1)))
    monkeypatch.setattr(capture, "is_capturing", lambda device=None: True)
    with pytest.raises(RuntimeError, match=r"Sometimes cannot be captured.*decomposition"):
        optimizer.step()
    assert_same_bits(optimizer.param_groups[0]["params"], before)
