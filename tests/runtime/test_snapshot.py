"""The check in C that stands between a changed tensor and a stale pointer."""

from array import array

import pytest
import torch

from optdsl.optim import AdamW
from optdsl.runtime.c import snapshot
from optdsl.runtime.c.snapshot import Snapshot
from optdsl.runtime.step import metadata


class Subclass(torch.Tensor):
    pass


def addresses(tensors):
    return array("q", map(torch.Tensor.data_ptr, tensors))


def some_tensors():
    others = [torch.ones(()), torch.ones(0, 3), torch.ones(9)[2:], torch.ones(2, 1, 2, 1, 2, 1, 2)]
    return [torch.ones(4, 4) for _ in range(20)] + others


def test_tensors_that_lie_alike_match_wherever_they_are():
    before, after = some_tensors(), some_tensors()
    taken = Snapshot.take(before, addresses(before))
    assert taken.addresses(after) == addresses(after) != addresses(before)
    assert taken.addresses(after[:-1]) is None


CHANGES = {
    "strides": torch.t,
    "shape": lambda x: x[:3],
    "rank": lambda x: x[None],
    "dtype": lambda x: x.view(torch.int32),
    "width": torch.Tensor.double,
    "device": lambda x: x.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "subclass": lambda x: x.as_subclass(Subclass),
    "none": lambda x: None,
    "number": lambda x: 1.0,
}


@pytest.mark.parametrize("position", [0, 19])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_other_change_shows(change, position):
    tensors = some_tensors()
    taken = Snapshot.take(tensors, addresses(tensors))
    tensors[position] = change(tensors[position])
    assert taken.addresses(tensors) is None


def train(between=lambda param, step: None):
    param = torch.linspace(-1, 1, 12).view(3, 4).clone().requires_grad_()
    optimizer = AdamW([param], lr=0.1)
    for step in range(4):
        param.grad = param.detach().cos()
        between(param, step)
        optimizer.step()
    return param.detach()


def test_later_steps_compare_no_layout_in_python(monkeypatch):
    expected = train()
    assert torch.equal(
        train(lambda _, step: step == 1 and monkeypatch.delattr(metadata.MetadataCheck, "accept")), expected
    )


def test_steps_are_the_same_without_it(monkeypatch):
    expected = train()
    monkeypatch.setattr(snapshot, "_look", lambda: None)
    assert torch.equal(train(), expected)


def test_it_is_not_used_on_a_release_of_torch_that_the_suite_has_not_run_on(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.12.0+cpu")
    assert snapshot._look.__wrapped__() is None


def test_a_gradient_with_a_pending_negation_is_not_read_as_it_lies():
    def negate_lazily(param, step):
        if step == 2:
            param.grad = torch._neg_view(-param.grad)

    torch.testing.assert_close(train(negate_lazily), train())
