"""Checks the C back end of this system, and prints digests of its results to compare with another system's.

python -m tests.c.digests
"""

import hashlib
import platform
import warnings

import torch

from optdsl import optim
from optdsl.runtime.c import snapshot
from optdsl.testing import check_optimizer

SHAPES = [(300, 301), (19, 301), (77,), *[(8, 768)] * 12]  # enough for two threads, on large tensors and on small
CASES = [
    ("AdamW", torch.float32, {"max_grad_norm": 1.0}),
    ("AdamW", torch.bfloat16, {"rounding": "stochastic", "state_dtype": torch.int8}),
    ("Lion", torch.float16, {"rounding": "kahan"}),
    ("Lamb", torch.float32, {}),
    ("Adafactor", torch.float32, {}),
    ("SGD", torch.float64, {"momentum": 0.9}),
]


def numbers(shape, seed, dtype):
    """From integers, since torch's normal numbers differ between systems."""
    counts = torch.arange(torch.Size(shape).numel()).view(shape) + 7919 * seed
    return ((counts * counts % 2039 - 1019) / 1024).to(dtype)


def digest(name, dtype, options):
    params = [numbers(shape, index, dtype).requires_grad_() for index, shape in enumerate(SHAPES)]
    optimizer = getattr(optim, name)(params, lr=0.01, backend="c", **options)
    for step in range(3):
        for index, param in enumerate(params):
            param.grad = numbers(param.shape, 100 * (step + 1) + index, dtype)
        optimizer.step()
    assert optimizer.backends_used == {"c"}
    data = torch.cat([param.detach().flatten() for param in params]).view(torch.uint8)
    return hashlib.sha256(bytes(data.tolist())).hexdigest()[:16]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*unsuitable storage")
    torch.set_num_threads(2)
    print(platform.system(), platform.machine(), "torch", torch.__version__, flush=True)
    for case in CASES:
        print(digest(*case), *case, flush=True)
    assert snapshot._look(), "tensors were checked in Python"
    print(check_optimizer(optim.Lamb, backend="c", dtypes=[torch.float32]))
