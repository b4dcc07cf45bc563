"""What a generated eager function reads and writes for one parameter, or for a stack of equal ones."""

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from optdsl.runtime.backend import decompositions, products
from optdsl.runtime.backend.decompositions import Decomposition, Results
from optdsl.runtime.backend.qr import cholesky, orthonormal
from optdsl.runtime.params import draws, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.shapes import Shape, domain_shape, viewed
from optdsl.runtime.params.widths import Widths
from optdsl.runtime.rule.description import Values

UNSET: Any = None  # in generated code, a value that the variant does not compute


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
    stack: Shape = ()  # or the length of a first axis that all tensors have, beyond `shape`
    widths: Widths = Widths(torch.float64, torch.float64)  # noqa: RUF009
    kernel: products.Kernel | None = None
    is_guarded: bool = False  # see `products.multiply`

    @classmethod
    def of(cls, member: Member, values: Values, shape: Shape | None = None, **fields: Any) -> "Frame":
        """For the whole member, or for a part of this shape."""
        shape = viewed(member.real_shape if shape is None else shape, member.rule.matrix_view)
        return cls(values, shape, storage.arithmetic_dtype(member.dtype), member.device, widths=member.widths, **fields)

    @property
    def axes(self) -> tuple[int, ...] | None:
        """Those of a reduction over each whole parameter."""
        return tuple(range(-len(self.shape), 0)) if self.stack else None

    def for_each(self, number: Any) -> torch.Tensor:
        """A float64 for each parameter of the stack, with all axes, from one for each or one for all."""
        number = number if isinstance(number, torch.Tensor) else constant(number, torch.float64, self.device)
        return number.double().reshape(-1, *[1] * len(self.shape)).expand(*self.stack, *[1] * len(self.shape))  # type: ignore[no-any-return]

    def real(self, value: Any, *like: torch.Tensor) -> Any:
        """A tensor in the type of the arithmetic, or in that of others. torch does the same for a single number."""
        if not (isinstance(value, torch.Tensor) and value.ndim):
            return value
        dtypes = [other.dtype for other in like if isinstance(other, torch.Tensor)] or [self.dtype]
        return value.to(self.device, reduce(torch.promote_types, dtypes))

    def narrow(self, x: torch.Tensor, width: str = "narrow") -> torch.Tensor:
        return x.to(getattr(self.widths, width))

    def spread(self, value: Any, domain: str) -> torch.Tensor:
        return self._filling(value, domain_shape(self.shape, domain))

    def expand(self, value: Any, rows: float, cols: float) -> torch.Tensor:
        return self._filling(value, self._matrix_shape(rows, cols))

    def _matrix_shape(self, rows: float, cols: float) -> Shape:
        shape = (*self.shape[:-2], int(rows), int(cols))
        return shape[2 - len(self.shape) :] if len(self.shape) < 2 and rows == 1 else shape  # a vector lacks axes

    def _filling(self, value: Any, shape: Shape) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            value = constant(value, self.dtype, self.device)
        spread: torch.Tensor = value.to(self.device, self.dtype).expand(*self.stack, *shape)
        return spread

    def indicator(self, condition: torch.Tensor) -> torch.Tensor:
        return condition.to(self.dtype)

    def product(self, y: torch.Tensor, z: torch.Tensor, **terms: Any) -> torch.Tensor:
        return self.multiply(products.Product(y, z, **terms))

    def multiply(self, product: products.Product) -> torch.Tensor:
        if not (self.kernel and product.is_plain and product.y.ndim == 3):
            return products.multiply(product, self.is_guarded)
        out = product.y.new_empty(product.shape, dtype=product.dtype)
        return self.write_product(product, out.view(out.mT.shape).mT if product.follows_addend else out)

    def write_product(self, product: products.Product, out: torch.Tensor) -> torch.Tensor:
        for call in products.bind(product, out, self.kernel, self.is_guarded):
            call()
        return out

    def eye(self, side: float) -> torch.Tensor:
        return self.expand(torch.eye(int(side), dtype=self.dtype, device=self.device), side, side)

    def argsort(self, x: torch.Tensor, dim: int, count: float) -> torch.Tensor:
        return x.argsort(dim=dim, stable=True).narrow(dim, 0, int(count)).to(self.dtype)

    def topk(self, x: torch.Tensor, count: float, dim: int, *, largest: bool) -> torch.Tensor:
        return x.topk(int(count), dim, largest).indices.to(self.dtype)

    def cholesky(self, x: torch.Tensor) -> Results:
        return (cholesky(decompositions.as_operand(x)),)

    def eigh(self, x: torch.Tensor) -> Results:
        return self._decompose(x, decompositions.eigh(x.shape[-1]))

    def qr(self, x: torch.Tensor) -> Results:
        return (orthonormal(decompositions.as_operand(x), self.product),)

    def svd(self, x: torch.Tensor, rank: float) -> Results:
        return self._decompose(x, decompositions.svd(x.shape[-2], x.shape[-1], int(rank)))

    def _decompose(self, x: torch.Tensor, how: Decomposition) -> Results:
        return decompositions.decompose(x, how, self.failures.append)

    def uniform(self, stream: Any, count: Any, call: float) -> torch.Tensor:
        return draws.uniform(self.indices, stream, count, call).to(self.dtype)

    def uniform_matrix(self, stream: Any, count: Any, call: float, rows: float, cols: float) -> torch.Tensor:
        shape = self._matrix_shape(rows, cols)
        indices = torch.arange(math.prod(shape), device=self.device).view(shape)
        return self._filling(draws.uniform(indices, stream, count, call), shape)

    def uniform_number(self, stream: Any, count: Any, call: float) -> torch.Tensor:
        return draws.uniform(torch.zeros((), dtype=torch.int64, device=self.device), stream, count, call).to(self.dtype)
