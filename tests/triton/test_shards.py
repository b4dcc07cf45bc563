"""Sharded parameters whose matrices have one element on a rank."""

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

from tests.distributed.problem import assert_same_path, feed, mesh, noise, rule
from tests.distributed.ranks import on_ranks
from tests.triton.problem import INTERPRETER


@INTERPRETER
@pytest.mark.filterwarnings("ignore:.*three axes")
@on_ranks(2)
def test_they_are_a_flat_list_only_if_no_other_rank_has_a_part_of_them():
    cuts = [((6, 1, 1), 0), ((3, 2, 1), 1), ((3, 1, 1), 2)]
    start = [noise(shape, torch.float64, index) for index, (shape, _) in enumerate(cuts)]
    single = [tensor.clone().requires_grad_() for tensor in start]
    params = [
        distribute_tensor(tensor.clone(), mesh(), [Shard(dim)], src_data_rank=None).requires_grad_()
        for tensor, (_, dim) in zip(start, cuts, strict=True)
    ]
    feed(params, rule("Adafactor", params, backend="triton"), range(2))
    feed(single, rule("Adafactor", single), range(2))
    assert_same_path(params, single, start, 1e-9)
