"""A checkpoint of `create_optimizer` goes on with its release's assignment, to that release's weights."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optdsl.optim import create_optimizer, step_in_backward
from tests.compatibility.assignments import CASES, FOLDERS, early_head, start, train
from tests.compatibility.problem import FROZEN
from tests.support.same_bits import assert_same_bits

RELEASE = FROZEN / "0.2.0"
RUNS = torch.load(RELEASE / "assignments.pt", weights_only=True)
LOADED = [case for case in CASES if case != "combined"]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def layout(state_dict):
    keys = ("optdsl", "param_names", "chunks", "chunk_dim", "transposed")
    return [[group.get(key) for key in keys] for group in state_dict["param_groups"]]


def assert_goes_on(run, saved):
    run[0].load_state_dict(saved["weights"])
    run[2].load_state_dict(copy.deepcopy(saved["scheduler"]))
    assert layout(run[1].state_dict()) == layout(saved["optimizer"])
    for name, found in train(*run, range(3, 6)).items():
        # Muon's products may be in 16 bits, whose rounding is not promised.
        assert (found - saved["later"][name]).norm() < 0.05 * (saved["weights"][name] - saved["later"][name]).norm()


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("case", LOADED)
def test_a_load_takes_over_the_files_assignment(case, has_trained):
    run = start(case)
    assert layout(run[1].state_dict()) != layout(RUNS[case]["optimizer"])
    train(*run, range(has_trained))
    run[1].load_state_dict(RUNS[case]["optimizer"])
    assert len(run[1].state) == len(list(run[0].parameters()))
    assert_goes_on(run, RUNS[case])


@pytest.mark.parametrize("case", CASES)
def test_the_assignment_can_be_made_ahead(case):
    run = start(case, assignment_from=RUNS[case]["optimizer"])
    assert layout(run[1].state_dict()) == layout(RUNS[case]["optimizer"]) and not run[1].state
    run[1].load_state_dict(RUNS[case]["optimizer"])
    assert_goes_on(run, RUNS[case])


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_distributed_checkpoint_loads_into_the_assignment_of_its_folder(kind):
    folder, options = RELEASE / f"assignment_{kind}", StateDictOptions(flatten_optimizer_state_dict=kind == "flattened")
    model, optimizer, _ = run = start(FOLDERS[kind], assignment_from=folder)
    saved = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(saved, checkpoint_id=folder, no_dist=True)
    set_optimizer_state_dict(model, optimizer, saved["optimizer"], options=options)
    assert_goes_on(run, RUNS[FOLDERS[kind]])


@pytest.mark.parametrize("case", LOADED)
def test_a_refused_load_changes_nothing(case):
    run, twin, damaged = start(case), start(case), copy.deepcopy(RUNS[case]["optimizer"])
    for each in (run, twin):
        train(*each, range(2))
    last, groups = damaged["state"][max(damaged["state"])], list(run[1].param_groups)
    last.update({key: torch.ones(99) for key in last if key != "step" and not key.startswith("wrapper")})
    with pytest.raises(ValueError, match="shape"):
        run[1].load_state_dict(damaged)
    assert list(map(id, run[1].param_groups)) == list(map(id, groups))
    assert_same_bits(*([train(*each, range(2, 4)), each[1].state_dict()] for each in (run, twin)))


def test_it_returns_to_this_releases_assignment():
    model, optimizer, scheduler = start("plain fallback")
    train(model, optimizer, scheduler, range(2))
    own = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(RUNS["plain fallback"]["optimizer"])
    optimizer.load_state_dict(own)
    assert_same_bits(optimizer.state_dict(), own)


def test_hooks_for_the_backward_pass_follow_the_parameters_to_their_members():
    results = []
    for early in (True, False):
        model, optimizer, _ = start("plain fallback")
        if early:
            step_in_backward(optimizer)
        optimizer.load_state_dict(RUNS["plain fallback"]["optimizer"])
        sum(param.sin().sum() for param in model.parameters()).backward()
        assert all(param.grad is None for param in model.parameters()) == early
        optimizer.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("case", "more", "file", "words"),
    [
        ("combined", {}, "combined", r"belong to Muon and AdamW.*assignment_from=state_dict"),
        ("chunks", {"overrides": {"3.weight": {"chunks": 2}}}, "chunks", "does not follow the override '3.weight'"),
        ("rank", {"overrides": {"head.bias": {"lr": 0.1}}}, "rank", "does not follow the override 'head.bias'"),
        ("rank", {}, "plain fallback", "another rule"),
    ],
)
def test_what_cannot_be_taken_over_is_refused(case, more, file, words):
    with pytest.raises(ValueError, match=words):
        start(case, **more)[1].load_state_dict(RUNS[file]["optimizer"])


def test_a_checkpoint_of_the_fallbacks_rule_does_not_replace_the_rule():
    saved = create_optimizer(early_head(), "adamw").state_dict()
    with pytest.raises(ValueError, match="param_groups"):
        create_optimizer(early_head(), "muon").load_state_dict(saved)
    with pytest.raises(ValueError, match="assignment_from is no checkpoint of Muon"):
        create_optimizer(early_head(), "muon", assignment_from=saved)


@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_an_optimizer_that_is_dropped_is_freed_at_once(rule):
    create_optimizer(early_head(), rule)  # torch keeps frames of a process's first optimizer
    gc.disable()
    try:
        reference = weakref.ref(create_optimizer(early_head(), rule))
        assert reference() is None
    finally:
        gc.enable()
