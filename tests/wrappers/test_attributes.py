"""A layer's `param_groups` and `state` can be treated as the plain attributes that they are in torch."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch

from optdsl.optim import SGD, AdamW, Combined, Lookahead, Scout
from tests.wrappers.helpers import assert_same, make_params, params_of, run, set_grads, through_file


def mixed(params):
    return Combined(SGD(params[:2], lr=0.1, momentum=0.9), torch.optim.AdamW([{"params": [p]} for p in params[2:]]))


LAYERS = {
    "Combined": mixed,
    "Lookahead": lambda params: Lookahead(AdamW([{"params": [p]} for p in params])),
    "Scout of Combined": lambda params: Scout(mixed(params)),
    "nested": lambda params: Combined(mixed(params[1:]), Lookahead(AdamW(params[:1]))),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    optimizer = LAYERS[request.param](make_params())
    run(optimizer, range(2))
    return optimizer


def ids(items):
    return list(map(id, items))


def moved_by_a_step(optimizer, params):
    before = copy.deepcopy(params)
    set_grads(params, 5)
    optimizer.step()
    return [not torch.equal(param, old) for param, old in zip(params, before, strict=True)]


def test_each_read_gives_the_same_object(layer):
    groups, state = layer.param_groups, layer.state
    run(layer, [2])
    layer.param_groups, layer.state = groups, state
    assert layer.param_groups is groups and layer.state is state and len(state) == 4
    assert type(copy.deepcopy(groups)) is list and type(copy.deepcopy(state)) is type(state.copy()) is defaultdict


@pytest.mark.parametrize("is_assigned", [False, True])
def test_changes_to_the_list_take_effect(layer, is_assigned):
    if is_assigned:
        layer.param_groups = groups = list(layer.param_groups)
        assert layer.param_groups is groups
    groups, extra = layer.param_groups, torch.ones(3, dtype=torch.float64, requires_grad=True)
    groups.append(groups[-1] | {"params": [extra]})
    params, dropped = params_of(layer), groups[0]
    del groups[0]
    assert moved_by_a_step(layer, params) == [id(param) not in ids(dropped["params"]) for param in params]
    groups.insert(0, dropped)
    assert all(moved_by_a_step(layer, params))


def test_a_replaced_state_keeps_its_entries_and_can_come_back(layer):
    twin, old = copy.deepcopy(layer), layer.state
    layer.state = defaultdict(dict)
    assert not layer.state and len(old) == 4
    layer.state = old
    layer.state = dict(layer.state)
    for each in (layer, twin):
        run(each, range(2, 4))
    assert_same(params_of(layer), params_of(twin))


def test_state_may_be_written_before_its_parameter_is_in_a_group(layer):
    twin, group = copy.deepcopy(layer), layer.param_groups[0]
    new = group["params"][0].detach().clone().requires_grad_()
    layer.state[new] = layer.state.pop(group["params"][0])
    assert layer.state.pop(group["params"][0], None) is None
    assert layer.state.setdefault(group["params"][0], 7) == layer.state.pop(group["params"][0]) == 7
    group["params"][0] = new
    for each in (layer, twin):
        run(each, [2])
    assert_same(params_of(layer), params_of(twin))


def test_stepping_one_group_at_a_time_equals_one_step():
    params, twins = make_params(), make_params()
    combined, twin = mixed(params), mixed(twins)
    for step in range(3):
        set_grads(params, step)
        everything = combined.param_groups
        for group in everything:
            combined.param_groups = [group]
            combined.step()
            combined.param_groups = everything
    run(twin, range(3))
    assert_same(params, twins)
    assert [len(member.param_groups) for member in combined.optimizers] == [1, 2]


def test_members_and_the_list_follow_each_other():
    combined = mixed(make_params())
    (first, last), groups = combined.optimizers, combined.param_groups
    groups.pop()
    assert len(last.param_groups) == 1
    combined.param_groups = groups = list(groups)
    groups.pop()
    first.add_param_group({"params": [torch.ones(2)]})
    assert combined.param_groups is groups and ids(groups) == ids(first.param_groups) and len(groups) == 2
    assert not last.param_groups
    run(combined, [0])
    combined.load_state_dict(combined.state_dict())


def test_reordered_groups_are_saved_and_copied_in_their_order():
    combined, resumed = mixed(make_params()), mixed(make_params())
    for each in (combined, resumed):
        groups = each.param_groups
        groups[0], groups[1] = groups[1], groups[0]
    run(combined, range(2))
    saved = through_file(combined.state_dict())
    assert ["betas" in group for group in saved["param_groups"]] == [True, False, True]
    for param, value in zip(params_of(resumed), params_of(combined), strict=True):
        param.detach().copy_(value)
    resumed.load_state_dict(saved)
    copied = pickle.loads(pickle.dumps(combined))
    for each in (combined, resumed, copied):
        run(each, range(2, 4))
    assert_same(params_of(resumed), params_of(combined))
    assert_same(params_of(copied), params_of(combined))


def test_setstate_resets_the_state_as_in_torch(layer):
    layer.__setstate__({"state": defaultdict(dict)})
    run(layer, range(2, 3))
    assert {float(entry["step"]) for entry in layer.state.values()} == {1}


def test_a_list_of_the_groups_type_is_a_list_of_its_own(layer):
    count, rebuilt = len(layer.param_groups), type(layer.param_groups)(layer.param_groups)
    rebuilt.pop()
    assert len(layer.param_groups) == count == len(rebuilt) + 1


def test_combined_shares_its_members_state():
    params = make_params()
    optimizer = Combined(AdamW(params[:2]), torch.optim.Adagrad(params[2:]))
    optimizer.share_memory()
    run(optimizer, range(2))
    assert all(optimizer.state[p][key].is_shared() for p, key in [(params[0], "exp_avg"), (params[2], "sum")])
