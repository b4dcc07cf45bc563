"""The followed packages' arguments and group keys: each works, or its error says what to write."""

import copy
import functools
import inspect
import io
import pickle
import warnings

import optdsl_generated
import pytest
import torch
from torch.utils import _pytree as pytree

from optdsl import optim
from tests.catalogue.problem import MATRICES, assert_same_path, case_id, start, train
from tests.catalogue.test_packages import REFERENCES
from tests.catalogue.test_their_checkpoints import RECORDED
from tests.support.same_bits import assert_same_bits

RULES = optdsl_generated.__all__


def their_arguments(name):
    if name in REFERENCES:
        cls = REFERENCES[name].load()
    elif name == "Adafactor":
        cls = pytest.importorskip("transformers").optimization.Adafactor
    else:
        return next(run["arguments"] for run in RECORDED if run["rule"] == name)
    arguments = inspect.signature(cls).parameters.values()
    return {each.name: each.default for each in arguments if each.default is not each.empty}


@pytest.mark.parametrize("name", [*REFERENCES, "Adafactor", *(run["rule"] for run in RECORDED)])
def test_every_argument_works_or_is_explained(name):
    cls = getattr(optim, name)
    for argument, default in their_arguments(name).items():
        try:
            cls(start(MATRICES), **{argument: default})
        except ValueError as error:
            assert argument in str(error)


@pytest.mark.parametrize("name", sorted(set(RULES) & set(dir(torch.optim))))
def test_torchs_defaults_and_groups_are_taken(name):
    theirs = getattr(torch.optim, name)(start(MATRICES))
    with warnings.catch_warnings(action="error"):
        getattr(optim, name)(theirs.param_groups, **theirs.defaults)


@pytest.mark.parametrize("name", RULES)
def test_an_optimizer_is_rebuilt_from_its_defaults(name):
    old = getattr(optim, name)(start(MATRICES), lr=0.3, rounding_seed=7)
    assert type(old)(start(MATRICES), **old.defaults).defaults == old.defaults
    assert old.param_groups[0]["rounding_seed"] == 7


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Adan", {"weight_decouple": True, "weight_decay": 0.1}),
        ("AdEMAMix", {"t_alpha_beta3": 20, "alpha": 3.0, "weight_decouple": True, "weight_decay": 0.1}),
        ("Prodigy", {"slice_p": 1, "fsdp_in_use": False}),
        ("AdaBelief", {"print_change_log": False}),
        ("StableAdamW", {"lr": 0.01, "triton": False, "kahan_sum": None}),
    ],
    ids=case_id,
)
def test_the_same_call_gives_the_same_result(name, kwargs):
    ours, theirs = getattr(optim, name)(start(), backend="eager", **kwargs), REFERENCES[name].load()(start(), **kwargs)
    assert_same_path(train(ours), train(theirs), 1e-6)  # optimi's count is a tensor, so it debiases in float32


@pytest.mark.parametrize(
    ("name", "kwargs", "error", "message"),
    [
        ("Prodigy", {"slice_p": 11}, ValueError, "slice_p=11 is not supported: .*state_dtype"),
        ("Lion", {"decoupled_weight_decay": True}, ValueError, "divide weight_decay by the first lr"),
        ("AdamW", {"decoupled_weight_decay": False}, ValueError, "use Adam"),
        ("Adafactor", {"relative_step": False, "scale_parameter": False}, ValueError, "relative_step.*scale_param"),
        ("Adafactor", {"clip_threshold": 2.0, "d": 3.0}, ValueError, "clip_threshold is d here, which was given too"),
        ("Adan", {"caution": True}, ValueError, r"use Cautious\(Adan\)"),
        ("AdamW", {"corrected_weight_decay": True}, ValueError, "the modifier Corrected"),
        ("ADOPT", {"clip_lambda": None}, ValueError, "clip_exp=None"),
        ("StableAdamW", {"beta1": 0.8}, ValueError, r"beta1 is betas\[0\] here"),
        ("AdamW", {"weightdecay": 0.1}, TypeError, "no argument 'weightdecay': did you mean 'weight_decay'"),
        ("AdamW", {"learning_rate": 0.1}, TypeError, "did you mean 'lr'"),
        ("AdamW", {"self": 1}, TypeError, "no argument 'self'"),
        ("Lion", {"eps": 1e-8}, TypeError, "Its hyperparameters are lr, betas, weight_decay"),
    ],
    ids=case_id,
)
def test_an_error_gives_our_spelling(name, kwargs, error, message):
    with pytest.raises(error, match=message):
        getattr(optim, name)(start(), **kwargs)


def test_signatures_are_exact_and_subclasses_are_served():
    class Tuned(optim.Prodigy):
        def __init__(self, params, note=None, **kwargs):
            super().__init__(params, **kwargs)

    for function in (optim.Prodigy, optim.Prodigy.step):
        assert all(each.kind is not each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    assert inspect.getfullargspec(optim.Prodigy.__init__).args[:3] == ["self", "params", "lr"]
    assert Tuned(params=start(), note="mine", slice_p=1, d0=0.1).defaults["d0"] == 0.1


LAYERS = {
    "alone": lambda rule: rule,
    "Lookahead": optim.Lookahead,
    "Scout": optim.Scout,
    "Combined": lambda rule: optim.Combined(optim.AdamW(start()), optim.Lookahead(rule)),
    "Scout of Combined": lambda rule: optim.Scout(optim.Combined(rule, optim.AdamW(start()))),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_setting_given_to_step(layer):
    optimizer = LAYERS[layer](optim.SophiaG(start()))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(TypeError, match=r"pass bs to the rule's constructor, or set group\['bs'\]"):
        optimizer.step(bs=64)
    assert_same_bits(optimizer.state_dict(), before)
    assert optimizer.step(closure=lambda: 3) == 3


def test_a_setting_given_to_step_by_position():
    with pytest.raises(TypeError, match="settings are keys of param_groups"):
        optim.SophiaG(start()).step(None, 64)


def test_a_wrapper_passes_settings_to_a_base_that_takes_them():
    theirs = optim.Lookahead(REFERENCES["SophiaG"].load()(start()))
    theirs.step = functools.partial(theirs.step, bs=1000)
    assert_same_path(train(optim.Lookahead(optim.SophiaG(start(), bs=1000))), train(theirs), 1e-6)


@pytest.mark.parametrize("wrapper", [optim.Lookahead, optim.Scout])
@pytest.mark.parametrize(
    ("name", "message"),
    [("k", "it is 'sync_period'"), ("alpha", "it is 'sync_rate'"), ("pullback_momentum", "it takes base_optimizer")],
)
def test_a_wrappers_error_gives_our_spelling(wrapper, name, message):
    with pytest.raises(TypeError, match=f"{wrapper.__name__} has no argument '{name}': {message}"):
        wrapper(optim.SGD(start()), **{name: 1})


def test_reading_a_key_that_only_the_package_keeps():
    theirs = REFERENCES["AdamWScheduleFree"].load()(start(), warmup_steps=10)
    ours = optim.AdamWScheduleFree(iter(start()), warmup_steps=10)
    p, group = train(ours, range(4))[0], ours.param_groups[0]
    with pytest.raises(KeyError, match=r"lr \* min\(1, state\[p\]\['step'\] / warmup_steps\)"):
        group["scheduled_lr"]
    train(theirs, range(4))
    advised = group["lr"] * min(1, ours.state[p]["step"] / group["warmup_steps"])
    assert float(advised) == pytest.approx(theirs.param_groups[0]["scheduled_lr"])
    assert group.get("scheduled_lr") is None and type(ours.state_dict()["param_groups"][0]) is dict
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_bits(twin.state_dict(), ours.state_dict())


def test_groups_that_the_user_built_give_the_hint_and_stay_the_users():
    held, (first, second) = {"params": start()}, start(MATRICES)
    listed = [{"params": [first]}, held]
    optimizer = optim.AdamWScheduleFree(listed)
    assert optimizer.param_groups[0] is listed[0] and optimizer.param_groups[1] is held is listed[1]
    for each in (
        optimizer,
        optim.SGDScheduleFree(params=[{"params": [second], "lr": 0.1}]),
        optim.SGDScheduleFree(params=start()),
        optim.SGDScheduleFree({"params": [p]} for p in start()),
    ):
        with pytest.raises(KeyError, match="keeps no scheduled_lr"):
            each.param_groups[0]["scheduled_lr"]


def test_a_group_with_hints_is_taken_for_a_dict():
    group = optim.AdamWScheduleFree(start()).param_groups[0]
    assert type(group)(group) == group == pytree.tree_map(lambda leaf: leaf, group)
    assert len(pytree.tree_leaves_with_path(group)) == len(pytree.tree_leaves(dict(group)))
    assert type(copy.copy(group)) is type(copy.deepcopy(group)) is dict
    torch.save(group, file := io.BytesIO())
    assert_same_bits(dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)), dict(group))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Muon", {"use_muon": False}, r"use_muon=False .*Combined\(Muon"),
        ("NorMuon", {"use_muon": False}, "use_muon=False"),
        ("GramMuon", {"use_muon": False}, "use_muon=False"),
        ("AdaMuon", {"use_muon": False}, "use_muon=False"),
        ("Scion", {"norm_kwargs": {"transpose": True}}, "keys of each group"),
        ("Prodigy", {"slice_p": 2}, "slice_p=2"),
        ("AdamW", {"decoupled_weight_decay": False}, "use Adam"),
        ("Adan", {"weight_decouple": True}, "it is no_prox here"),
        ("StableAdamW", {"beta2": 0.5}, r"it is betas\[1\] here"),
    ],
    ids=case_id,
)
def test_a_group_key_that_would_change_the_update_elsewhere(name, keys, message):
    cls, (first, second) = getattr(optim, name), start(MATRICES)
    with pytest.raises(ValueError, match=message):
        cls([{"params": [first], **keys}])
    optimizer = cls([first])
    with pytest.raises(ValueError, match=f"in group 1, .*{message}"):
        optimizer.add_param_group({"params": [second], **keys})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Muon", {"use_muon": True}),
        ("Scion", {"norm_kwargs": {}}),
        ("AdamW", {"use_muon": False, "decoupled_weight_decay": False, "weight_decay": 0.0}),
        ("Adan", {"weight_decouple": True, "no_prox": True}),
        ("StableAdamW", {"triton": False}),
    ],
    ids=case_id,
)
def test_a_group_key_that_agrees_with_the_rule(name, keys):
    with warnings.catch_warnings(action="error"):
        assert keys.items() <= getattr(optim, name)([{"params": start(MATRICES), **keys}]).param_groups[0].items()


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("weightdecay", "weight_decay"),
        ("weight-decay", "weight_decay"),
        ("wieght_decay", "weight_decay"),
        ("weight_decays", "weight_decay"),
        ("LR", "lr"),
        ("learning_rate", "lr"),
        ("beta", "betas"),
        ("beta2", "betas"),
        ("maximise", "maximize"),
        ("state_type", "state_dtype"),
    ],
)
def test_a_near_miss_gets_one_warning_at_the_users_line(key, meant):
    with pytest.warns(UserWarning, match=f"'{key}' has no effect; did you mean '{meant}'") as caught:
        optimizer = optim.AdamW([{"params": [p], key: 0.0} for p in start()])
    assert [warning.filename for warning in caught] == [__file__]
    assert optimizer.param_groups[0][key] == 0.0


OWN_KEYS = """initial_lr max_lr min_lr lr_scale lr_mult lr_factor base_lr swa_lr max_momentum base_momentum momentum
name names group_name id layer_id step steps used rank scale weight_decay_scale wd_mult layer_decay is_embedding moe"""


@pytest.mark.parametrize("name", RULES)
def test_other_keys_stay_the_users_own(name):
    cls = getattr(optim, name)
    followed = {"momentum"} if name == "Kron" else set()  # pytorch-optimizer's name for its b1
    keys = dict.fromkeys({*OWN_KEYS.split(), 3} - inspect.signature(cls).parameters.keys() - followed, 0.5)
    with warnings.catch_warnings(action="error"):
        assert keys.items() <= cls([{"params": start(MATRICES), **keys}]).param_groups[0].items()
