"""Options as a configuration file gives them."""

import pytest
import torch

from optdsl.optim import AdamW
from optdsl.runtime.options import STATE_DTYPES
from tests.support.same_bits import assert_same_bits


def state_after_a_step(group, **options):
    param = torch.ones(16, 256)
    param.grad = torch.ones_like(param)
    optimizer = AdamW([{"params": [param], **group}], rounding="stochastic", backend="eager", **options)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer.state[param]


@pytest.mark.filterwarnings("ignore:.*in float16 .*underflows")
@pytest.mark.parametrize("dtype", STATE_DTYPES, ids=str)
def test_every_state_dtype_can_be_text(dtype):
    expected = state_after_a_step({}, state_dtype=dtype)
    for text in (str(dtype), str(dtype).removeprefix("torch.")):
        assert_same_bits(state_after_a_step({}, state_dtype=text), expected)
        assert_same_bits(state_after_a_step({"state_dtype": text}), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state_dtype": "bf16"}, "'bfloat16'.*state_dtype='bf16'"),
        ({"max_grad_norm": "1e-1"}, "max_grad_norm='1e-1'.*YAML"),
        ({"maximize": "false"}, "maximize='false'"),
    ],
)
def test_other_text_is_refused_with_the_spelling_that_works(options, words):
    with pytest.raises(ValueError, match=words):
        AdamW([torch.ones(1)], **options)
