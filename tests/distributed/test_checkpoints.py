"""`torch.distributed.checkpoint`: exact resumes, other numbers of ranks, and full state dicts."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

from optdsl.optim import AdamW, Combined, Lamb, Lookahead, Muon, Scout
from tests.distributed.problem import (
    MATRICES_ONLY,
    ONE_OF_EACH_SHAPE,
    assert_same_path,
    feed,
    mesh,
    network,
    rule,
    sharded,
    snapshot,
    whole,
)
from tests.distributed.ranks import on_ranks, run_on_ranks
from tests.support.formats import FORMATS
from tests.support.same_bits import assert_same_bits
from tests.support.sample import SAMPLED_RULES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BEFORE, AFTER = range(3), range(3, 5)


def build(name, form=None, backend="auto"):
    """Sharded if this is a rank. Without `form`, in float64."""
    dtype, options = FORMATS[form] if form else (torch.float64, {})
    model = network(dtype, bias=name not in MATRICES_ONLY)
    if dist.is_initialized():
        sharded(model)
    if name != "wrappers":
        return model, rule(name, model.parameters(), backend=backend, **options)
    matrices, rest = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    members = Scout(Muon(matrices, **options), 0.5, 2), Lookahead(Lamb(rest, **options), 0.5, 2)
    return model, Combined(*members, max_grad_norm=0.1)


def checkpoint(model, optimizer, **options):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer, **options), strict=True))


def save_and_go_on(folder, **case):
    model, optimizer = build(**case)
    feed(model.parameters(), optimizer, BEFORE)
    dcp.save(checkpoint(model, optimizer), checkpoint_id=folder)
    feed(model.parameters(), optimizer, AFTER)
    end = snapshot(model.parameters(), optimizer)
    if dist.get_rank() == 0:
        torch.save(end, folder / "unbroken.pt")
    dist.barrier()


def resume(folder, exactly, **case):
    model, optimizer = build(**case)
    loaded = checkpoint(model, optimizer)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(model, optimizer, **loaded)
    start = whole([param.detach() for param in model.parameters()])
    feed(model.parameters(), optimizer, AFTER)
    unbroken = torch.load(folder / "unbroken.pt", weights_only=True)
    if exactly:
        assert_same_bits(snapshot(model.parameters(), optimizer), unbroken)
    else:
        assert_same_path(model.parameters(), unbroken["params"], start, 1e-9)


def stop_and_resume(folder, **case):
    save_and_go_on(folder, **case)
    resume(folder, exactly=True, **case)


@pytest.mark.parametrize("name", SAMPLED_RULES)
def test_every_rule_resumes_bit_for_bit(name, tmp_path):
    run_on_ranks(2, stop_and_resume, folder=tmp_path, name=name, form="int8", backend="eager")


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "wrappers"])
@pytest.mark.parametrize("form", ["kahan", "int4"])
def test_copies_of_the_weights_resume_with_their_remainders(name, form, tmp_path):
    run_on_ranks(2, stop_and_resume, folder=tmp_path, name=name, form=form, backend="eager")


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_resumes_bit_for_bit_on_any_number_of_ranks(form, tmp_path):
    case = {"folder": tmp_path, "name": "AdamW", "form": form, "backend": "c"}
    run_on_ranks(2, stop_and_resume, **case)
    run_on_ranks(3, resume, exactly=True, **case)
    resume(exactly=True, **case)


@pytest.mark.parametrize("name", [*ONE_OF_EACH_SHAPE, "wrappers"])
def test_saved_on_two_ranks_and_loaded_on_one_and_on_three(name, tmp_path):
    case = {"folder": tmp_path, "name": name}
    run_on_ranks(2, save_and_go_on, **case)
    run_on_ranks(3, resume, exactly=False, **case)
    resume(exactly=False, **case)


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize(
    ("name", "form"), [("AdamW", "kahan"), ("AdamW", "int8"), ("AdamW", "int4"), ("Prodigy", None), ("wrappers", None)]
)
@on_ranks(2)
def test_a_full_state_dict(name, form, broadcast):
    """As trainers save one file from rank 0."""
    model, optimizer = build(name, form)
    feed(model.parameters(), optimizer, BEFORE)
    saved = whole(checkpoint(model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=broadcast)))
    assert bool(saved["optim_state_dict"]) == (dist.get_rank() == 0 or not broadcast)
    twin, resumed = build(name, form)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_model_state_dict(twin, saved["model_state_dict"], options=options)
    set_optimizer_state_dict(twin, resumed, saved["optim_state_dict"], options=options)
    feed(model.parameters(), optimizer, AFTER)
    feed(twin.parameters(), resumed, AFTER)
    assert_same_bits(snapshot(twin.parameters(), resumed), snapshot(model.parameters(), optimizer))


@pytest.mark.parametrize("form", ["kahan", "int8", "int4"])
@on_ranks(3)
def test_load_state_dict_takes_the_file_of_one_process(form):
    _, optimizer = build("AdamW", form)
    single = network(FORMATS[form][0])
    saver = AdamW(single.parameters(), lr=0.01, **FORMATS[form][1])
    feed(single.parameters(), saver, BEFORE)
    optimizer.load_state_dict(saver.state_dict())
    assert_same_bits(snapshot([], optimizer), snapshot([], saver))


@on_ranks(3)
def test_an_empty_shard_of_packed_codes_steps_saves_and_loads():
    def run(place, backend, saved=None):
        torch.manual_seed(0)
        layer = place(torch.nn.Linear(2051, 2, bias=False, dtype=torch.bfloat16))  # two rows for three ranks
        optimizer = AdamW(layer.parameters(), backend=backend, **FORMATS["int4"][1])
        if saved:
            optimizer.load_state_dict(saved)
        else:
            feed(layer.parameters(), optimizer, BEFORE)
        return snapshot([] if saved else layer.parameters(), optimizer)

    for backend in ("c", "eager"):
        expected = run(lambda layer: layer, backend)
        assert "exp_avg-int4" in expected["optimizer"]["state"][0]
        assert_same_bits(run(partial(fully_shard, mesh=mesh()), backend), expected)
        loaded = run(partial(fully_shard, mesh=mesh()), backend, expected["optimizer"])
        assert_same_bits(loaded["optimizer"], expected["optimizer"])
