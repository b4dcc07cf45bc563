"""The optimizer under test: what it accepts, and runs of it on fixed weights and gradients."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from optdsl.interface import SEED
from optdsl.runtime.layers import RuleOptimizer, open_ahead, parameters_of
from optdsl.runtime.params.refusals import MissingOptionError
from optdsl.testing._verdicts import SkippedError, describe, require, snapshot

Factory = Callable[..., Optimizer]
Shape = tuple[int, ...]

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64)
# The first is large enough for 8-bit state. None is a whole number of vectors or blocks.
_SHAPES: tuple[Shape, ...] = ((17, 259), (37,), (9, 5), (6, 6), (3, 4, 5), (4, 3, 2, 5), (1,), ())
LOSS = 1.5
_GIVEN = (0.5, 128.0, 2.0)  # on both sides of the usual thresholds
LONGEST_WAIT = 1000  # steps, after which an optimizer that has moved no weight is taken never to


@lru_cache(maxsize=512)
def _normal(shape: Shape, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _fill(like: Tensor, values: Callable[[Shape], Tensor]) -> Tensor:
    """Numbers that every dtype holds exactly, so that runs in different dtypes can be compared."""
    exact = values((*like.shape, 2) if like.is_complex() else tuple(like.shape)).bfloat16().half().float()
    return torch.empty_like(like).copy_(torch.view_as_complex(exact) if like.is_complex() else exact)


def gradient_for(param: Tensor, position: int, step: int) -> Tensor:
    """Noise around a direction that lasts, which rules that estimate a distance need."""
    seed = 1000 * (position + 1)
    return _fill(param.detach(), lambda shape: _normal(shape, seed) + 0.5 * _normal(shape, seed + 1 + step))


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work, inside any wrappers."""
    if (base := getattr(optimizer, "base_optimizer", None)) is not None:
        return innermost(base)
    return [leaf for member in getattr(optimizer, "optimizers", ()) for leaf in innermost(member)] or [optimizer]


def supply(optimizer: Optimizer, step: int = 0) -> dict[str, Any]:
    """Give made-up values to the rules that take them. Returns the keywords that `optimizer.step` needs."""
    for leaf in innermost(optimizer):
        names = leaf._rule.given_states if isinstance(leaf, RuleOptimizer) else ()
        for param in parameters_of(leaf) if names else ():
            RuleOptimizer.give(cast(RuleOptimizer, leaf), param, **dict.fromkeys(names, _GIVEN[step % len(_GIVEN)]))
    if not getattr(optimizer, "takes_loss", False):
        return {}
    return {"loss": torch.full((), LOSS, device=parameters_of(optimizer)[0].device)}


class Subject:
    def __init__(
        self, factory: Factory, kwargs: dict[str, Any], dtypes: Sequence[torch.dtype], device: torch.device
    ) -> None:
        self._factory = factory
        self.kwargs = kwargs
        self.device = device
        self.backends_used: set[str] = set()
        self.faults: list[str] = []  # of the check under way
        self.omissions: list[str] = []
        self.shapes, self.dtype = self._probe(dtypes)
        self.dtypes = [dtype for dtype in dtypes if self.accepts(self.shapes[0], dtype)]
        self.refused_dtypes = [dtype for dtype in dtypes if dtype not in self.dtypes]
        sample = self.build(self.params())
        if not isinstance(sample, Optimizer):
            raise TypeError(f"cls must make a torch.optim.Optimizer, but it made a {type(sample).__name__}")
        self.name = type(sample).__name__
        self.is_wrapper = innermost(sample) != [sample]
        # The hyperparameters that all groups have, with the first one's values.
        first, *others = sample.param_groups
        self.settings = {key: first[key] for key in first.keys() - {"params"} if all(key in g for g in others)}
        keywords = inspect.signature(factory).parameters.values()
        self.has_backends, self.has_exact_products = (
            all(hasattr(leaf, "backends_used") for leaf in innermost(sample))
            and any(keyword.name == option or keyword.kind is keyword.VAR_KEYWORD for keyword in keywords)
            for option in ("backend", "exact_products")
        )

    def _probe(self, dtypes: Sequence[torch.dtype]) -> tuple[list[Shape], torch.dtype]:
        """Three shapes and a dtype that the constructor takes."""
        for dtype in dtypes:
            shapes: list[Shape] = []
            for shape in _SHAPES:
                shapes += [shape] if len(shapes) < 3 and self.accepts(shape, dtype) else []
            if shapes:
                return (shapes * 3)[:3], dtype
        self.build([self.param(_SHAPES[0], dtype=dtypes[0])])  # for the constructor's own words
        raise ValueError("the constructor refuses every parameter that was tried")

    def accepts(self, shape: Shape, dtype: torch.dtype | None = None) -> bool:
        try:
            optimizer = self.build([param := self.param(shape, dtype=dtype)])
        except ValueError:
            return False
        if param.ndim == 3 or param.itemsize == 2:  # only a step tells whether these need an option
            param.grad = gradient_for(param, 0, 0)
            try:
                for leaf in innermost(optimizer):
                    if isinstance(leaf, RuleOptimizer):
                        open_ahead(leaf)
            except Exception as error:  # any other fault is for the checks to report
                return not isinstance(error, MissingOptionError)
        return True

    @cached_property
    def wait(self) -> int:
        """The number of steps before the first that moves a weight, or 0 if none does."""
        run = self.run()
        while run.steps <= LONGEST_WAIT:
            if run.step().has_moved:
                return run.steps - 1
        return 0

    def enough(self, steps: int) -> int:
        """`steps`, or as many more as it takes for the weights to move, so that there is something to compare."""
        return max(steps, self.wait + 1)

    def need(self, shape: Shape, dtype: torch.dtype | None = None) -> None:
        if not self.accepts(shape, dtype):
            raise SkippedError(f"the constructor refuses shape {shape}" + (f" in {dtype}" if dtype else ""))

    def need_setting(self, name: str) -> Any:
        if self.settings.get(name) is None:
            raise SkippedError(f"the groups have no '{name}'")
        return self.settings[name]

    def build(self, params: Any, **overrides: Any) -> Optimizer:
        kwargs = snapshot(self.kwargs) | overrides  # a tensor `lr` is written in place
        if "backend" in overrides:
            kwargs.pop("use_triton", None)
        optimizer = self._factory(params, **kwargs)
        for leaf in innermost(optimizer) if isinstance(optimizer, Optimizer) else ():
            # Two runs are compared, and by default each optimizer has random numbers of its own.
            for group in (
                (leaf.defaults, *leaf.param_groups) if isinstance(leaf, RuleOptimizer) and SEED not in kwargs else ()
            ):
                group.update({SEED: 0} if type(group.get(SEED)) is int else {})
        if callable(train := getattr(optimizer, "train", None)):
            train()
        return optimizer

    def param(self, shape: Shape, position: int = 0, dtype: torch.dtype | None = None) -> Parameter:
        """Weights of many sizes, so that a small update shows in some of them even in 16 bits."""
        like = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return Parameter(_fill(like, lambda shape: 0.02 * _normal(shape, position) ** 3))

    def params(self, dtypes: Sequence[torch.dtype] = ()) -> list[Parameter]:
        """One of each shape; or one of the first shape for each of `dtypes`, then one of the second."""
        pairs = [*((self.shapes[0], dtype) for dtype in dtypes), (self.shapes[1], self.dtype)]
        pairs = pairs if dtypes else [(shape, self.dtype) for shape in self.shapes]
        return [self.param(shape, position, dtype) for position, (shape, dtype) in enumerate(pairs)]

    def run(self, params: Sequence[Tensor] = (), group: dict[str, Any] | None = None, **overrides: Any) -> "Run":
        params = list(params) or [*self.params()]
        optimizer = self.build([{"params": params, **group}] if group else params, **overrides)
        return Run(self, params, optimizer, overrides.get("backend"))

    @contextmanager
    def case(self, label: str) -> Iterator[None]:
        """A part of a check. The check goes on after it, whatever happens in it."""
        try:
            yield
        except SkippedError as error:
            self.omissions.append(f"left out, {label}: {error}")
        except Exception as error:
            self.faults.append(f"{label}: {describe(error)}")


class Run:
    """An optimizer and its parameters. Their gradients depend on nothing but their places and the step."""

    def __init__(
        self, subject: Subject, params: Sequence[Tensor], optimizer: Optimizer, backend: str | None = None
    ) -> None:
        self.subject = subject
        self.params = list(params)
        self.optimizer = optimizer
        self.start: list[Tensor] = snapshot(self.params)
        self.steps = 0
        self.is_ordinary = True  # whether every back end can take these tensors
        self._demand = backend or subject.kwargs.get("backend")
        self._seen = subject.backends_used if backend is None else set()

    def feed(self) -> None:
        for position, param in enumerate(self.params):
            param.grad = gradient_for(param, position, self.steps) if param.requires_grad else None

    def supply(self) -> dict[str, Any]:
        return supply(self.optimizer, self.steps)

    def apply(self) -> None:
        for leaf in innermost(self.optimizer):
            for name, most in leaf._rule.followed.needs_calls.items() if isinstance(leaf, RuleOptimizer) else ():
                if self.steps == most // 2:
                    getattr(leaf, name)()
        self.optimizer.step(**self.supply())
        self.steps += 1
        self.note_backends()

    def step(self, count: int = 1) -> "Run":
        for _ in range(count):
            self.feed()
            self.apply()
        return self

    @property
    def has_moved(self) -> bool:
        return not all(map(torch.equal, self.params, self.start))

    @property
    def backends_used(self) -> set[str]:
        return {name for leaf in innermost(self.optimizer) for name in getattr(leaf, "backends_used", ())}

    def note_backends(self) -> None:
        if self.is_ordinary:
            self._seen |= (used := self.backends_used)
            # No back end runs while all parameters wait for a gradient that is not zero.
            all_wait = not used and all(param.grad is not None and not param.grad.any() for param in self.params)
            is_met = self._demand in (None, "auto") or used == {self._demand} or all_wait
            require(is_met, f"backend={self._demand!r} was demanded, and the step ran on {sorted(used) or 'none'}")

    def set(self, **settings: Any) -> "Run":
        for group in self.optimizer.param_groups:
            group.update(settings)
        return self

    def state_of(self, param: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self.optimizer.state.get(param, {})
        return state

    def contents(self) -> dict[str, Any]:
        """A copy of the weights and the state."""
        return {"weights": snapshot(self.params), "state": snapshot([self.state_of(param) for param in self.params])}

    def continued_in(self, other: "Run", state_dict: dict[str, Any]) -> "Run":
        """`other`, given these weights and a checkpoint."""
        with torch.no_grad():
            for theirs, ours in zip(other.params, self.params, strict=True):
                theirs.copy_(ours)
        other.optimizer.load_state_dict(state_dict)
        other.steps = self.steps
        return other
