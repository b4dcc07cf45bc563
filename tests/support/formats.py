"""The storage formats: the dtype of the weights, and the options."""

import torch

FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {"rounding": "nearest"}),
    "stochastic": (torch.bfloat16, {"rounding": "stochastic"}),
    "kahan": (torch.bfloat16, {"rounding": "kahan"}),
    "int8": (torch.bfloat16, {"rounding": "stochastic", "state_dtype": torch.int8}),
    "int4": (torch.bfloat16, {"rounding": "kahan8", "state_dtype": "int4"}),
}
