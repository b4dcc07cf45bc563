"""A distributed checkpoint of an earlier release loads on other numbers of ranks. sharded.py writes the folder."""

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

from tests.compatibility.problem import after, assert_same_move
from tests.compatibility.releases import assert_near, assert_same_values, frozen
from tests.compatibility.sharded import build, checkpoint, train
from tests.distributed.problem import whole
from tests.distributed.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def resume(release, name, run):
    model, optimizer = build(name)
    loaded = checkpoint(model, optimizer)
    dcp.load({name: loaded}, checkpoint_id=release / "sharded")
    set_state_dict(model, optimizer, **loaded)
    # `dcp.load` passes over any key that the receiver lacks.
    assert_same_values(whole(checkpoint(model, optimizer)), run["saved"])
    later = train(model, optimizer, after())
    if name == "Scout kahan":
        assert_near(later, run["later"])
    else:
        assert_same_move(later, run["later"], list(run["saved"]["model_state_dict"].values()), 1e-4)


@frozen("sharded.pt")
def test_in_one_process(release, name, run):
    resume(release, name, run)


@frozen("sharded.pt")
def test_on_three_ranks(release, name, run):
    run_on_ranks(3, resume, release=release, name=name, run=run)
