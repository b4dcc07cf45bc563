"""A reduction that feeds only small state is taken in the sweep that stores, on every back end and on shards."""

import pytest
import torch
import torch.distributed as dist

from optdsl.optim import AdamW, Averaged, Cautious, Graft, Lion, Monitored
from tests.distributed import problem
from tests.distributed.ranks import on_ranks
from tests.support.same_bits import assert_same_bits
from tests.support.spec_text import import_file, stepped, write
from tests.triton.problem import DEVICES, give_gradients, result, train

BY_ROWS = """
@rule
def R(p, g, step, moved: Rows, seen: Cols, count: Scalar, most: Scalar, *, lr=0.1):
    update = g / (1 + moved + count)
    p = p - lr * update
    moved = moved + norm(update, dim=-1)
    seen = maximum(seen, amax(p, dim=-2))
    count, most = count + step, amax(moved)
"""


@pytest.mark.parametrize("backend", ["eager", "c"])
def test_small_state_is_read_as_it_was_and_stored_last(tmp_path, backend):
    cls = import_file(write(tmp_path, BY_ROWS)).R
    assert [sweep.domain for sweep in cls._rule.step.sweeps].count("elements") == 1
    p = torch.linspace(-1, 1, 600, dtype=torch.float64).view(2, 300)
    optimizer, expected, moved, seen = cls([p], backend=backend), p.clone(), 0, torch.zeros(1, 300).double()
    for count in (0, 1, 3):
        p.grad = (p + count).cos()
        optimizer.step()
        update = p.grad / (1 + moved + count)
        expected, moved = expected - 0.1 * update, moved + update.norm(dim=-1, keepdim=True)
        seen = seen.maximum(expected.amax(0, keepdim=True))
    found = [p, *(optimizer.state[p][name] for name in ("moved", "seen", "most", "count"))]
    torch.testing.assert_close(found, [expected, moved, seen, moved.max(), torch.tensor(6.0).double()])


def test_a_reduction_that_fills_an_element_state_still_cuts(tmp_path):
    cls = import_file(write(tmp_path, "@rule\ndef R(p, g, m):\n    p, m = p - g, sum(g)")).R
    p, optimizer = stepped(cls, [0.0, 0.0], [1.0, 2.0], backend="c")
    assert p.tolist() == [-1.0, -2.0] and optimizer.state[p]["m"].tolist() == [3.0, 3.0]


def test_all_such_reductions_join_the_last_sweep():
    first, second = Monitored(Cautious(AdamW))._rule.step.sweeps
    assert (len(first.reductions), len(second.reductions)) == (1, 3) and "p" not in first.loads


@pytest.mark.parametrize("device", DEVICES)
def test_triton_equals_c(tmp_path, device):
    for cls in (Monitored(Averaged(Graft(Lion, AdamW))), import_file(write(tmp_path, BY_ROWS)).R):
        torch.testing.assert_close(*(result(train(cls, [(5, 67)], where)) for where in (device, None)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("state_dtype", [None, "int4"])
def test_monitoring_changes_no_random_rounding(device, state_dtype):
    options = {"dtype": torch.bfloat16, "rounding": "stochastic", "state_dtype": state_dtype}
    plain = result(train(AdamW, [(16, 256)], **options))
    for where in (None, device) if state_dtype is None else (None,):
        monitored = result(train(Monitored(AdamW), [(16, 256)], where, **options))
        assert_same_bits({key: monitored[key] for key in plain}, plain)


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_that_the_scaler_skips_stores_nothing(device):
    optimizer = train(Monitored(AdamW), [(5, 67)], device, fused=True)
    before = result(optimizer)
    give_gradients(optimizer, 7)
    optimizer.grad_scale, optimizer.found_inf = torch.ones((), device=device), torch.ones((), device=device)
    optimizer.step()
    assert_same_bits(result(optimizer), before)


@on_ranks(2)
def test_shards_give_whole_norms_and_disagree_before_any_store():
    models = problem.sharded(problem.network()), problem.network()
    optimizers = [Monitored(AdamW)(model.parameters()) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        problem.feed(model.parameters(), optimizer, range(2))
    torch.testing.assert_close(*(problem.whole(each.state_dict()["state"]) for each in optimizers))

    params = list(models[0].parameters())
    optimizer, before = Monitored(AdamW)(params), problem.whole(params)
    problem.give_gradients(params, 0)
    params[dist.get_rank()].grad = None
    with pytest.raises(RuntimeError, match="gradient"):
        optimizer.step()
    assert_same_bits(problem.whole(params), before)
