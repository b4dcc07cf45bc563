"""Gradients of very different sizes in one 4-bit block shorten some steps, and the user is told."""

import warnings

import pytest
import torch

from benchmarks import step_size
from optdsl import optim
from optdsl.runtime.params import formats
from optdsl.runtime.params.storage import Format
from optdsl.runtime.step import floor
from optdsl.runtime.step.floor import FIRST_LOOK

pytestmark = pytest.mark.filterwarnings("error")


def uneven(shape=(32, 131), small=0.01):
    """A factor for each element's gradient: every fourth along the second axis is `small`."""
    factors = torch.ones(shape)
    factors[:, ::4] = small
    return factors


def said(optimizer, param, factors, steps=FIRST_LOOK, step=None):
    generator = torch.Generator().manual_seed(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(steps):
            gradient = torch.empty_like(param).copy_(factors * torch.randn(param.shape, generator=generator))
            if step:
                step(gradient)
            else:
                param.grad = gradient
            optimizer.step()
    return [str(warning.message) for warning in caught]


def start(shape=(32, 131), cls=optim.AdamW, **settings):
    param = torch.zeros(shape, requires_grad=True)
    return cls([("table", param)], **{"state_dtype": "int4", "backend": "c"} | settings), param


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_small_gradients_among_large_ones_get_one_warning(backend):
    (message,) = said(*start(backend=backend), uneven(), steps=2 * FIRST_LOOK)
    assert all(word in message for word in ["unsuitable storage", "'exp_avg_sq'", "'table'", "state_dtype=torch.int8"])


@pytest.mark.parametrize("small", [1.0, 0.5, 0.0])
def test_like_gradients_are_silent_and_so_are_dead_units(small):
    assert said(*start(), uneven(small=small), steps=4 * FIRST_LOOK) == []


def test_rows_may_differ_since_each_has_its_own_scales():
    assert said(*start(), uneven((131, 32)).T) == []


def test_the_cure_is_silent():
    assert said(*start(state_dtype="int8"), uneven()) == []


def test_gradients_that_part_later_are_noticed():
    optimizer, param = start(betas=(0.9, 0.9))
    assert said(optimizer, param, 1.0) == []
    assert len(said(optimizer, param, uneven())) == 1


def test_the_warning_comes_before_anything_changes():
    optimizer, param = start()
    assert said(optimizer, param, uneven(), steps=FIRST_LOOK - 1) == []
    before = param.clone()
    with pytest.raises(UserWarning, match="lowest code"):
        optimizer.step()
    assert torch.equal(param, before) and optimizer.state_dict()["state"][0]["step"] == FIRST_LOOK - 1


def test_a_channels_last_parameter():
    param = torch.zeros(16, 32, 3, 3).to(memory_format=torch.channels_last)
    assert said(optim.AdamW([param], state_dtype="int4"), param, uneven(param.shape, small=0.0)) == []
    assert len(said(optim.AdamW([param], state_dtype="int4"), param, uneven(param.shape))) == 1


def test_a_long_vector():
    assert len(said(*start((8191,), narrow_vectors=True), uneven((1, 8191))[0])) == 1


def test_stepping_in_backward():
    optimizer, param = start()
    optim.step_in_backward(optimizer)
    assert len(said(optimizer, param, uneven(), step=param.backward)) == 1


def test_sparse_gradients():
    optimizer, param = start(cls=optim.SparseAdam)

    def step(gradient):
        gradient[::2] = 0
        param.grad = gradient.to_sparse(1)
        optimizer.step()

    (message,) = said(optimizer, param, uneven(), step=step)
    assert "'table'" in message and "shape" not in message  # the step sees only the rows that were hit


@pytest.mark.parametrize("cls", [optim.SparseAdam, optim.AdamW])
def test_rarely_hit_rows_are_silent(cls):
    optimizer, param = start((4000, 64), cls)
    generator = torch.Generator().manual_seed(0)
    for _ in range(FIRST_LOOK):
        rows = torch.randint(len(param), (1, 32), generator=generator)
        values = torch.randn(32, 64, generator=generator)
        gradient = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)
        param.grad = gradient if cls is optim.SparseAdam else gradient.to_dense()
        optimizer.step()
    assert param.any(1).sum() > len(param) / 2


@pytest.mark.parametrize("age", [1, 2, 5])
def test_young_state_is_silent(age):
    optimizer, param = start((128, 131))
    said(optimizer, param, 1.0, steps=FIRST_LOOK - 1 - age)
    optimizer.state.clear()
    assert said(optimizer, param, 1.0, steps=age + 1) == []


def test_nan_is_not_blamed_on_the_format():
    optimizer, param = start()
    assert said(optimizer, param, torch.nan, steps=1) + said(optimizer, param, 1.0) == []


def test_an_average_that_starts_from_one_square_is_silent():
    assert said(*start((64, 256), optim.ADOPT), 1.0) == []


def test_looks_grow_rare(monkeypatch):
    optimizer, param = start()
    counts = []
    monkeypatch.setattr(floor, "_count", lambda *_: counts.append(optimizer.state[param]["step"].item()) or [0, 0])
    said(optimizer, param, 1.0, steps=600)
    assert counts == [127, 255, 511]


def test_a_tensor_without_values_is_not_looked_at(monkeypatch):
    monkeypatch.setattr(floor, "FIRST_LOOK", 2)
    param = torch.zeros(64, 64, device="meta")
    assert said(optim.AdamW([param], state_dtype="int4"), param, 1.0, steps=3) == []


def test_sampled_codes_are_those_that_a_load_decodes():
    shape, form = (5, 37), Format(torch.uint8, "stochastic", "nonnegative", is_packed=True)
    codes = torch.randint(256, (5, 19), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    values = formats.load(form, codes, torch.full((5, 1), 127, dtype=torch.uint8), torch.float32, shape)
    assert torch.equal(
        formats.packed_codes_at(codes, 37, torch.arange(5 * 37)), values.unique(return_inverse=True)[1].flatten()
    )


@pytest.mark.parametrize(("spread", "count"), [(2, 0), (1000, 1)])
def test_the_distance_holds_or_is_warned_of(spread, count):
    (result,) = step_size.compare("AdamW", {}, ["4-bit state"], step_size.gradients(1000, spread))
    assert result.holds and result.warnings == count and (result.distance < 0.9) == bool(count)
