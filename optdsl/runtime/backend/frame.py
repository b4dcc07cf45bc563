"""What a generated eager function reads and writes for one parameter."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from optdsl.runtime.backend import decompositions, products
from optdsl.runtime.backend.decompositions import Decomposition, Results
from optdsl.runtime.params import draws
from optdsl.runtime.params.shapes import Shape, domain_shape
from optdsl.runtime.rule.description import Values


def constant(value: float, dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
    """A number, filled in on the device. Copying it there, as `torch.tensor` and `torch.where` would, waits."""
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:  # which `full` refuses
        value = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()  # the largest, or infinity
    return torch.full((), value, dtype=dtype, device=device)


@dataclass(slots=True)
class Frame:
    """The inputs and the results of a generated eager function."""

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
    indices: Any = None  # of the elements in the whole parameter, for a rule that draws
    failures: list[torch.Tensor] = field(default_factory=list)  # of decompositions: a mask over the matrices for each

    def spread(self, value: Any, domain: str) -> torch.Tensor:
        return self._filling(value, domain_shape(self.shape, domain))

    def expand(self, value: Any, rows: float, cols: float) -> torch.Tensor:
        return self._filling(value, self._matrix_shape(rows, cols))

    def _matrix_shape(self, rows: float, cols: float) -> Shape:
        shape = (*self.shape[:-2], int(rows), int(cols))
        return shape[1:] if len(self.shape) == 1 and rows == 1 else shape  # a vector's own values have one axis

    def _filling(self, value: Any, shape: Shape) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            value = constant(value, self.dtype, self.device)
        spread: torch.Tensor = value.to(self.device, self.dtype).expand(shape)
        return spread

    def indicator(self, condition: torch.Tensor) -> torch.Tensor:
        return condition.to(self.dtype)

    def add_product(self, a: Any, x: torch.Tensor, b: Any, y: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        """`a * x + b * (y @ z)`"""
        return products.add_product(a, x, b, y, z)

    def eye(self, side: float) -> torch.Tensor:
        return self.expand(torch.eye(int(side), dtype=self.dtype, device=self.device), side, side)

    def argsort(self, x: torch.Tensor, dim: int, count: float) -> torch.Tensor:
        return x.argsort(dim=dim, stable=True).narrow(dim, 0, int(count)).to(self.dtype)

    def eigh(self, x: torch.Tensor) -> Results:
        return self._decompose(x, decompositions.eigh(x.shape[-1]))

    def qr(self, x: torch.Tensor) -> Results:
        return self._decompose(x, decompositions.qr(x.shape[-2], x.shape[-1]))

    def svd(self, x: torch.Tensor, rank: float) -> Results:
        return self._decompose(x, decompositions.svd(x.shape[-2], x.shape[-1], int(rank)))

    def _decompose(self, x: torch.Tensor, how: Decomposition) -> Results:
        return decompositions.decompose(x, how, lambda failed: self.failures.append(failed[None]))

    def uniform(self, stream: Any, count: Any, call: float) -> torch.Tensor:
        return draws.uniform(self.indices, stream, count, call).to(self.dtype)

    def uniform_matrix(self, stream: Any, count: Any, call: float, rows: float, cols: float) -> torch.Tensor:
        shape = self._matrix_shape(rows, cols)
        indices = torch.arange(math.prod(shape), device=self.device).view(shape)
        return draws.uniform(indices, stream, count, call).to(self.dtype)

    def uniform_number(self, stream: Any, count: Any, call: float) -> torch.Tensor:
        return draws.uniform(torch.zeros((), dtype=torch.int64, device=self.device), stream, count, call).to(self.dtype)
