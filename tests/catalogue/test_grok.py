"""GrokAdamW against grokadamw, which takes a parameter's depth from its place and keeps its moments in the groups."""

import copy
import inspect
import io

import pytest
import torch

from optdsl import optim
from tests.catalogue.problem import STEPS, assert_same_path, case_id, start, train
from tests.catalogue.test_packages import ADAM

pytestmark = pytest.mark.filterwarnings("ignore:::grokadamw.grokadamw", "ignore:.*CUDA is not available")

OTHERS = {**ADAM, "alpha_init": 0.7, "lamb": 1.0, "gamma": 0.2, "grokking_signal_decay_rate": 2.0}


def package():
    return pytest.importorskip("grokadamw").GrokAdamW


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("eager", torch.float64, 1e-9), ("c", torch.float64, 1e-9), ("c", torch.float32, 1e-3)],
    ids=["eager", "c", "c-float32"],
)
@pytest.mark.parametrize(
    ("kwargs", "keys"),
    [
        ({"gamma": 0.1}, {}),
        (OTHERS, {"train_loss": 1.0, "eval_loss": 3.0}),
        ({**OTHERS, "gradient_clipping": 0.0}, {"train_loss": 3.0, "eval_loss": 1.0}),
    ],
    ids=case_id,
)
def test_a_group_for_each_layer_gives_the_packages_steps(kwargs, keys, backend, dtype, tolerance):
    groups = [{"params": [p], "layer": index, **keys} for index, p in enumerate(start(dtype=dtype))]
    ours = optim.GrokAdamW(groups, layer=0, backend=backend, **kwargs)
    assert_same_path(train(ours), train(package()([{"params": start(), **keys}], **kwargs)), tolerance)
    assert ours.backends_used == {backend}


def test_the_signal_stands_for_the_packages_functions():
    kwargs = OTHERS | {"gamma": 0.0, "grokking_signal_fns": [lambda: 0.2, lambda: 0.6]}
    theirs = package()(start(), **kwargs)
    with pytest.raises(ValueError, match="write their mean to each group's grokking_signal"):
        optim.GrokAdamW(start(), **kwargs)
    ours = optim.GrokAdamW(start(), **kwargs | {"grokking_signal_fns": None, "grokking_signal": 0.4})
    assert_same_path(train(ours), train(theirs), 1e-9)


def test_only_gamma_has_another_default():
    ours, theirs = (inspect.signature(cls).parameters for cls in (optim.GrokAdamW, package()))
    assert theirs.keys() - ours.keys() == {"grokking_signal_fns"}
    assert {name for name in theirs.keys() & ours.keys() if ours[name].default != theirs[name].default} == {"gamma"}


def test_a_checkpoint_goes_on_as_in_the_package_which_loses_its_moments():
    def resumed(cls, **kwargs):
        train(saver := package()(start(), **ADAM, **kwargs), range(15))
        torch.save(saver.state_dict(), file := io.BytesIO())
        loader = cls(copy.deepcopy(saver.param_groups[0]["params"]))
        loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        return train(loader, range(15, STEPS))

    assert_same_path(resumed(optim.GrokAdamW, gamma=0.0), resumed(package(), gamma=0.0), 1e-9)
    with pytest.raises(ValueError, match=r"gamma=0\.1 is not supported: it needs a group with a layer"):
        resumed(optim.GrokAdamW)
