"""The checkpoint's format, what a load converts, and what it refuses."""

import copy
import io
import pickle

import numpy
import pytest
import torch

from optdsl import optim
from tests.runtime.helpers import make_params
from tests.support.same_bits import assert_same_bits

NAMES = ["weight", "square", "twin"]


def stepped(cls=optim.AdamW, steps=2, dtype=torch.float32, named=True, **options):
    params = make_params([(16, 260), (3, 3), (3, 3)], dtype)
    optimizer = cls(list(zip(NAMES, params, strict=True)) if named else params, backend="eager", **options)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def everything(optimizer):
    return copy.deepcopy([optimizer.param_groups[0]["params"], optimizer.state_dict()])


def test_the_format():
    saved = stepped().state_dict()
    assert saved.keys() == {"state", "param_groups"}
    own = {"optdsl": "AdamW/1", "maximize": False, "state_dtype": None, "rounding": None, "rounding_seed": 0}
    rule = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "amsgrad": False}
    assert saved["param_groups"] == [own | rule | {"params": [0, 1, 2], "param_names": NAMES}]
    assert {key: value.dtype for key, value in saved["state"][0].items()} == {
        "step": torch.float64,
        "exp_avg": torch.float32,
        "exp_avg_sq": torch.float32,
    }


def group(**changes):
    return lambda saved: saved["param_groups"][0].update(changes)


def state(**changes):
    return lambda saved: saved["state"][2].update(changes)


DAMAGE = {
    "another rule": (group(optdsl="Lamb/1"), "saved by Lamb, another rule"),
    "newer": (group(optdsl="AdamW/2"), "has format 2, and this optdsl reads up to 1"),
    "no tag": (group(optdsl=3), "must be a rule and a format"),
    "a model's": (lambda saved: saved.pop("param_groups"), "has no 'param_groups'"),
    "no state": (lambda saved: saved.pop("state"), "has no 'state'"),
    "a group more": (lambda saved: saved["param_groups"].append(saved["param_groups"][0]), "has 2 'param_groups'"),
    "a parameter less": (group(params=[0, 2], param_names=["weight", "twin"]), "nothing for parameter 'square'"),
    "reordered names": (group(param_names=["weight", "twin", "square"]), "'twin' in place of 'square'"),
    "reordered numbers": (group(params=[1, 0, 2]), r"'exp_avg' of parameter 'weight' .* has shape \(3, 3\)"),
    "listed twice": (group(params=[0, 1, 1]), "lists parameter 1 twice"),
    "stray state": (lambda saved: saved["state"].update({7: {}}), "'state' for parameter 7"),
    "a key less": (lambda saved: saved["state"][2].pop("exp_avg_sq"), "'exp_avg_sq' of parameter 'twin' .* is missing"),
    "no count": (lambda saved: saved["state"][2].pop("step"), "'step' of parameter 'twin' .* is missing"),
    "shape": (state(exp_avg=torch.zeros(9)), r"'exp_avg' of parameter 'twin' .* has shape \(9,\), not \(3, 3\)"),
    "integers": (state(exp_avg=torch.zeros(3, 3, dtype=torch.int8)), "'exp_avg' of parameter 'twin' .* has dtype"),
    "no tensor": (state(exp_avg=[0.0] * 9), "'exp_avg' of parameter 'twin' .* is a list"),
    "meta": (state(exp_avg=torch.zeros(3, 3, device="meta")), "'exp_avg' of parameter 'twin' .* meta"),
    "bad count": (state(step=-1), "'step' of parameter 'twin' .* not a count"),
    "no dict": (lambda saved: saved["state"].update({2: 5}), "state of parameter 'twin' .* not a dict"),
    "a string": (group(lr="1e-3"), "lr='1e-3'"),
    "bad option": (group(maximize="yes"), "maximize='yes'"),
}


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_a_refusal_names_the_fault_and_the_run_goes_on(damage, words):
    saved, optimizer = stepped(steps=3, lr=0.5).state_dict(), stepped()
    damage(saved)
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(saved)
    optimizer.step()
    assert_same_bits(everything(optimizer), everything(stepped(steps=3)))


def test_a_parameter_whose_state_was_cut_from_the_file():
    saved = stepped().state_dict()
    del saved["state"][2]
    optimizer = stepped()
    optimizer.load_state_dict(saved)  # it cannot be told from one that has had no gradient
    optimizer.step()
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [3, 3, 1]


def test_lost_scales_are_named():
    saved = stepped(state_dtype=torch.int8).state_dict()
    del saved["state"][0]["exp_avg_scales"]
    with pytest.raises(ValueError, match=r"'exp_avg_scales' of parameter 'weight' .* is missing"):
        stepped(state_dtype=torch.int8).load_state_dict(saved)


def test_another_librarys_other_rule_is_refused_by_its_keys():
    params = make_params([(16, 260), (3, 3), (3, 3)])
    theirs = torch.optim.SGD(params, momentum=0.9)
    theirs.step()
    with pytest.raises(ValueError, match=r"'(step|exp_avg)' of parameter 'weight' .* is missing"):
        stepped().load_state_dict(theirs.state_dict())


def test_names_may_gain_a_prefix():
    saved, optimizer = stepped().state_dict(), stepped(steps=0)
    saved["param_groups"][0]["param_names"] = [f"module.{name}" for name in NAMES]
    optimizer.load_state_dict(saved)
    assert_same_bits(optimizer.state_dict(), stepped().state_dict())


FORMATS = {
    "float32": {"state_dtype": torch.float32},
    "bfloat16": {"rounding": "stochastic"},
    "kahan": {"rounding": "kahan"},
    "int8": {"state_dtype": torch.int8},
    "int4": {"state_dtype": "int4", "rounding": "kahan8"},
}


@pytest.mark.parametrize("saver", FORMATS)
@pytest.mark.parametrize("loader", FORMATS)
def test_a_load_converts_to_the_receivers_storage_format(saver, loader):
    def make(form, steps):
        return stepped(steps=steps, dtype=torch.bfloat16, **FORMATS[form])

    optimizer, reader = make(loader, 0), make("float32", 0)
    optimizer.load_state_dict(make(saver, 2).state_dict())
    found, native = optimizer.state_dict(), make(loader, 2).state_dict()
    assert found["param_groups"] == native["param_groups"]
    assert {k: v.dtype for k, v in found["state"][0].items()} == {k: v.dtype for k, v in native["state"][0].items()}
    reader.load_state_dict(found)
    values, exact = reader.state_dict()["state"][0], make("float32", 2).state_dict()["state"][0]
    for key in ("exp_avg", "exp_avg_sq"):
        error = (values[key] - exact[key]).norm() / exact[key].norm()
        assert error < (0.35 if "int4" in (saver, loader) else 0.08 if "int8" in (saver, loader) else 0.005)


@pytest.mark.parametrize("name", ["Lion", "Prodigy", "AdamWScheduleFree", "Adafactor"])
def test_a_step_with_zero_gradients_creates_every_key(name):
    """It is how torch.distributed.checkpoint learns what to load."""
    empty, used = stepped(getattr(optim, name), 0), stepped(getattr(optim, name), 3).state_dict()
    assert not empty.state and empty.state_dict()["state"] == {}
    empty.zero_grad(set_to_none=False)
    empty.param_groups[0]["lr"] = 0.0
    empty.step()
    found = empty.state_dict()
    assert found["param_groups"][0].keys() == used["param_groups"][0].keys()
    for key, entries in used["state"].items():
        assert {k: v.shape for k, v in found["state"][key].items()} == {k: v.shape for k, v in entries.items()}


def test_a_tensor_rate_is_copied():
    saver, loader = stepped(lr=torch.tensor(0.25)), stepped(lr=torch.tensor(0.5))
    loader.load_state_dict(saver.state_dict())
    saver.param_groups[0]["lr"].zero_()
    assert loader.param_groups[0]["lr"] == 0.25


def test_eval_mode_is_part_of_the_checkpoint():
    saver, loader = stepped(optim.AdamWScheduleFree), stepped(optim.AdamWScheduleFree, 0)
    saver.eval()
    loader.load_state_dict(saver.state_dict())
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        loader.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_keeps_the_options(duplicate):
    optimizer = duplicate(stepped(max_grad_norm=0.5, fused=True))
    assert optimizer.max_grad_norm == 0.5 and optimizer._step_supports_amp_scaling
    assert "backend='eager'" in optimizer.explain()


def test_config_objects_are_saved_as_plain_python():

    optimizer = stepped(lr=numpy.float32(0.5), betas=numpy.array([0.5, 0.75]), amsgrad=numpy.bool_(True))
    optimizer.param_groups[0]["note"] = {"kind": numpy.str_("decay"), "layers": range(2), "depth": numpy.int64(3)}
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    (saved,) = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["param_groups"]
    assert (saved["lr"], saved["betas"], saved["amsgrad"]) == (0.5, [0.5, 0.75], True)
    assert saved["note"] == {"kind": "decay", "layers": [0, 1], "depth": 3}


@pytest.mark.gpu
def test_loading_from_the_cpu_needs_no_second_copy_on_the_device():
    optimizer = optim.AdamW(make_params([(1024, 1024)] * 8, device="cuda"))
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.load_state_dict(saved)
    assert torch.cuda.max_memory_allocated() - before < 16 * 2**20  # the state is 64 MiB
