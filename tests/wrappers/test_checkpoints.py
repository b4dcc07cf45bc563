"""Saving and loading wrappers and Combined, with torch.save and with torch.distributed.checkpoint."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import SGD, Adafactor, AdamW

from optdsl.optim.combined import Combined
from optdsl.optim.wrapper import Lookahead, Scout
from tests.wrappers.helpers import assert_same, copies, make_params, params_of, run, through_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

STACKS = {
    "lookahead": lambda p: Lookahead(AdamW(p, lr=0.1), 0.3, 4),
    "scout": lambda p: Scout(AdamW(p, lr=0.1), 0.1, 4),
    "stateless": lambda p: Scout(SGD(p, lr=0.1), 0.1, 4),
    "stochastic": lambda p: Lookahead(SGD([{"params": p, "rounding": "stochastic"}], lr=0.1), 0.3, 4),
    "nested": lambda p: Lookahead(Scout(Lookahead(SGD(p, lr=0.1, momentum=0.9), 0.5, 2), 0.1, 3), 0.5, 5),
    "combined": lambda p: Combined(AdamW(p[:1], lr=0.1), SGD(p[1:], lr=0.1), max_grad_norm=1),
    "mixed": lambda p: Scout(Combined(Lookahead(AdamW(p[:2], lr=0.1), 0.5, 3), Adafactor(p[2:], lr=0.1)), 0.1, 4),
}


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [0, 1, 4, 7])
def test_resuming_equals_never_stopping(make, dtype, stop):
    optimizer = make(make_params(dtype))
    run(optimizer, range(stop))
    resumed = make(copies(params_of(optimizer)))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    run(optimizer, range(stop, 13))
    run(resumed, range(stop, 13))
    assert_same(params_of(resumed), params_of(optimizer))
    assert_same(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_a_load_replaces_all_state_and_shares_nothing_with_its_input(make):
    source, target = make(make_params()), make(make_params())
    run(source, range(3))
    run(target, range(6))
    checkpoint = source.state_dict()
    before = copy.deepcopy(checkpoint)
    target.load_state_dict(checkpoint)
    assert_same(target.state_dict(), before)
    run(target, range(3, 9))
    assert_same(checkpoint, before)
    target.load_state_dict(make(make_params()).state_dict())
    assert not target.state
    assert not target.state_dict()["state"]


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_distributed_checkpoint_resumes_and_does_not_disturb(make, tmp_path):
    def build(params):
        model = torch.nn.ParameterList(copies(params))
        model[1].requires_grad_(False)
        return model, make(list(model))

    (model, optimizer), (_, undisturbed) = build(make_params()), build(make_params())
    run(optimizer, range(7))
    optimizer.zero_grad()
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=tmp_path)
    new_model, resumed = build(model)
    loaded = {"optimizer": get_optimizer_state_dict(new_model, resumed)}
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(new_model, resumed, loaded["optimizer"])
    run(undisturbed, range(13))
    for each in (optimizer, resumed):
        run(each, range(7, 13))
        assert_same(params_of(each), params_of(undisturbed))


def test_a_flattened_distributed_checkpoint_loads_or_is_refused():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model = torch.nn.ParameterList(make_params())
    combined, resumed, wrapper = (STACKS[name](list(model)) for name in ("combined", "combined", "lookahead"))
    run(combined, range(3))
    run(wrapper, range(3))
    model.zero_grad()
    set_optimizer_state_dict(model, resumed, get_optimizer_state_dict(model, combined, options=options))
    assert_same(resumed.state_dict(), combined.state_dict())
    with pytest.raises(ValueError, match="flatten_optimizer_state_dict"):
        set_optimizer_state_dict(model, wrapper, get_optimizer_state_dict(model, wrapper, options=options))


def test_the_settings_are_part_of_the_checkpoint():
    optimizer = Lookahead(SGD(make_params()))
    optimizer.load_state_dict(Lookahead(SGD(make_params(), lr=0.5), 0.25, 9).state_dict())
    assert (optimizer.sync_rate, optimizer.sync_period, optimizer.param_groups[0]["lr"]) == (0.25, 9, 0.5)


def test_format_1_stays_readable():
    param = torch.tensor([3.0], requires_grad=True)
    param.grad = torch.tensor([-2.0])
    optimizer = Scout(SGD([param]))
    buffers = {"slow": 0.0, "previous": 3.0, "squares": 0.5, "highest": 2.0, "lowest": 1.0}
    group = SGD([param], lr=1).state_dict()["param_groups"][0]
    own = {"format": "Scout/1", "tracked": "1", "sync_rate": 0.0, "sync_period": 3, "steps": 5, "steps_since_sync": 2}
    optimizer.load_state_dict(
        {
            "state": {0: {f"wrapper_{name}": torch.tensor([value]) for name, value in buffers.items()}},
            "param_groups": [group | {f"wrapper_{name}": value for name, value in own.items()}],
        }
    )
    optimizer.step()
    # The updates 1, 2, 2 have c = sqrt(3) / 2.
    assert param.item() == pytest.approx(5 * (1 - 3**0.5 / 2))


def test_holocrons_checkpoint_restores_the_base_and_starts_a_period():
    base, optimizer = AdamW(make_params()), Lookahead(AdamW(make_params()))
    run(base, range(3))
    run(optimizer, range(2))
    groups = [{"params": [0, 1, 2, 3], "lr": 1e-3}]
    optimizer.load_state_dict({"state": {}, "param_groups": groups, "base_state_dict": base.state_dict()})
    assert_same(optimizer.state_dict(), Lookahead(base).state_dict())


def group(saved):
    return saved["param_groups"][-1]


def swap_entries(saved):
    saved["state"][2], saved["state"][3] = saved["state"][3], saved["state"][2]


def without_betas(saved):
    del group(saved)["betas"]


def without_steps(saved):
    for entry in saved["state"].values():
        entry.pop("step", None)


FAULTS_OF_THE_BASE = [
    (lambda saved: saved.pop("state"), "no 'state'"),
    (lambda saved: saved["param_groups"].pop(), r"has \d 'param_groups'"),
    (lambda saved: group(saved)["params"].pop(), "'params'"),
    (lambda saved: saved["state"][3].update(exp_avg=torch.zeros(3, 2)), r"'exp_avg' of parameter 'd' has shape \(3, 2"),
    (lambda saved: saved["state"][3].pop("exp_avg_sq"), "parameter 'd' lacks 'exp_avg_sq'"),
    (swap_entries, "of parameter 'c' has shape"),
    (without_betas, "lacks .*'betas'"),
    (without_steps, "'step'"),
]
FAULTS_OF_A_WRAPPER = [
    (lambda saved: saved["state"][3].pop("wrapper_lowest"), "parameter 'd' lacks 'wrapper_lowest'"),
    (lambda saved: saved["state"].pop(3), "parameter 'd' lacks 'wrapper_slow'"),
    (lambda saved: saved["state"][3].update(wrapper_slow=torch.zeros(3)), "'wrapper_slow' of parameter 'd' has shape"),
    (lambda saved: saved["state"][3].update(wrapper_slow=None), "'wrapper_slow' of parameter 'd' must be a tensor"),
    (lambda saved: saved["state"][3].update(wrapper_slow=torch.ones(2, 3).int()), "'wrapper_slow' .* is torch.int32"),
    (lambda saved: group(saved).update(wrapper_format="Lookahead/1"), "is Lookahead's .* this optimizer is Scout"),
    (lambda saved: group(saved).update(wrapper_format="Scout/2"), "Scout/2.* upgrade"),
    (lambda saved: group(saved).pop("wrapper_format"), r"base_optimizer\.load_state_dict"),
    (lambda saved: group(saved).pop("wrapper_steps"), "lacks 'wrapper_steps'"),
    (lambda saved: group(saved).update(wrapper_sync_period=0), "'wrapper_sync_period' must be"),
]


def scout(named):
    return Scout(AdamW(named, lr=0.1), 0.1, 4)


def combined(named):
    return Combined(Lookahead(SGD(named[:1], lr=0.1, momentum=0.9)), AdamW(named[1:], lr=0.1))


@pytest.mark.parametrize(
    ("make", "damage", "message"),
    [(scout, *fault) for fault in FAULTS_OF_THE_BASE + FAULTS_OF_A_WRAPPER]
    + [(combined, *fault) for fault in FAULTS_OF_THE_BASE],
)
def test_a_refused_load_names_the_fault_and_changes_nothing(make, damage, message):
    other, optimizer, undisturbed = (make(list(zip("abcd", make_params(), strict=True))) for _ in range(3))
    run(other, range(20, 25))
    for saved_group in other.param_groups:
        saved_group["lr"] = 7
    checkpoint = through_file(other.state_dict())
    damage(checkpoint)
    run(optimizer, range(3))
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    run(optimizer, range(3, 9))
    run(undisturbed, range(9))
    assert_same(params_of(optimizer), params_of(undisturbed))


@pytest.mark.parametrize(
    "make", [lambda a, b: Combined(AdamW([a]), AdamW([b])), lambda a, b: Lookahead(AdamW([a, b]))], ids=["two", "one"]
)
def test_a_checkpoint_of_parameters_in_another_order_or_under_other_keys_is_refused(make):
    first, second = (("first", torch.ones(2, requires_grad=True)), ("second", torch.ones(2, requires_grad=True)))
    optimizer = make(first, second)
    run(optimizer, range(1))
    saved = optimizer.state_dict()
    with pytest.raises(ValueError, match="in another order"):
        make(second, first).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"parameter '(0|first)'"):
        optimizer.load_state_dict(saved | {"state": {str(key): entry for key, entry in saved["state"].items()}})
