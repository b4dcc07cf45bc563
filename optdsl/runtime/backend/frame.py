"""What a generated eager function reads and writes for one parameter."""

from dataclasses import dataclass, field
from typing import Any

import torch

from optdsl.runtime.backend import products
from optdsl.runtime.params.shapes import Shape, domain_shape
from optdsl.runtime.rule.description import Values


@dataclass(slots=True)
class Frame:
    """The inputs and the results of a generated eager function. Its fields are part of runtime interface 1."""

    values: Values  # hyperparameters and facts, and what is handed over between stages
    shape: Shape = ()
    dtype: torch.dtype = torch.float64  # of the arithmetic
    device: torch.device | None = None
    parameter: Any = None
    gradient: Any = None
    step: Any = None
    state: Values = field(default_factory=dict)
    new_parameter: Any = None
    new: Values = field(default_factory=dict)

    def spread(self, value: Any, domain: str) -> torch.Tensor:
        shape = domain_shape(self.shape, domain)
        if not isinstance(value, torch.Tensor):
            value = torch.full((), value, dtype=torch.float64).to(self.dtype)  # `full` refuses what overflows
        spread: torch.Tensor = value.to(self.device, self.dtype).expand(shape)
        return spread

    def indicator(self, condition: torch.Tensor) -> torch.Tensor:
        return condition.to(self.dtype)

    def add_product(self, a: Any, x: torch.Tensor, b: Any, y: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        """`a * x + b * (y @ z)`"""
        return products.add_product(a, x, b, y, z)
