"""A `torch.distributed.checkpoint` folder moves between torch's classes and ours, with `allow_partial_load=True`."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from optdsl import optim
from tests.catalogue.problem import MATRICES, STEPS, assert_same_path, case_id, float64_scalars, start, train
from tests.catalogue.test_torch_optim import FULLEST_CASES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")


@pytest.mark.parametrize(("saver", "loader"), [(torch.optim, optim), (optim, torch.optim)], ids=["in", "out"])
@pytest.mark.parametrize(("name", "kwargs"), FULLEST_CASES, ids=case_id)
def test_the_run_goes_on(name, kwargs, saver, loader, tmp_path):
    with float64_scalars():
        model = torch.nn.ParameterList(start(MATRICES))
        first = getattr(saver, name)(model.parameters(), **kwargs)
        train(first, range(15))
        dcp.save(get_optimizer_state_dict(model, first), checkpoint_id=tmp_path)

        twin = copy.deepcopy(model)
        second = getattr(loader, name)(twin.parameters(), **kwargs | {"lr": 0.123})
        saved = get_optimizer_state_dict(twin, second)
        dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        set_optimizer_state_dict(twin, second, saved)
        twin.load_state_dict(model.state_dict())
        tolerance = 0.04 if name == "Muon" else 1e-9  # its iteration is in bfloat16
        assert_same_path(train(second, range(15, STEPS)), train(first, range(15, STEPS)), tolerance)


def test_a_flag_that_came_after_a_release_is_a_key_only_where_it_is_on(tmp_path):
    """`dcp.load` raises for a key that the folder lacks."""
    model = torch.nn.ParameterList(start(MATRICES))
    optimizer = optim.APOLLO(model.parameters(), rank=2, scale_front=False, backend="eager")
    train(optimizer, range(2))
    saved = get_optimizer_state_dict(model, optimizer)
    (group,) = saved["param_groups"]
    older = {key: value for key, value in group.items() if key not in ("scale_front", "disable_nl")}
    dcp.save(saved | {"param_groups": [older]}, checkpoint_id=tmp_path)
    dcp.load(saved, checkpoint_id=tmp_path)

    groups = [{"params": [model[0]], "disable_nl": True}, {"params": [model[1]]}]
    resumed = optim.APOLLO([{"params": group["params"]} for group in groups], backend="eager")
    resumed.load_state_dict(optim.APOLLO(groups).state_dict())
    train(resumed, [0])
    assert ["last_norm" in resumed.state[p] for p in model] == [False, True]


def test_a_load_turns_off_such_a_flag_if_the_saved_run_had_it_off():
    saver, loader = optim.APOLLO(start(MATRICES), rank=2), optim.APOLLO(start(MATRICES), rank=2, scale_front=True)
    loader.load_state_dict(saver.state_dict())
    assert loader.param_groups[0]["scale_front"] is False
    assert "disable_nl" not in loader.param_groups[0]
