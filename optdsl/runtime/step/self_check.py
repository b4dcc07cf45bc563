"""Runs a new kernel and the eager function side by side on small tensors, before it touches anyone's weights."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from optdsl.interface import GRADIENT_COLUMN, STEP_COLUMN
from optdsl.runtime.backend.runner import (
    GRADIENT_SQUARES,
    Backend,
    Call,
    Columns,
    Inputs,
    StageRunner,
    UnavailableError,
    Work,
)
from optdsl.runtime.backend.scratch import Scratch
from optdsl.runtime.backend.stages import OneProcess, run_stages
from optdsl.runtime.backend.torch_code import domain_of
from optdsl.runtime.c import forks
from optdsl.runtime.eager.runner import EAGER
from optdsl.runtime.params import formats, shapes, state, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.storage import Stored
from optdsl.runtime.rule.description import Method, TorchCode, Values, active
from optdsl.runtime.rule.hyperparameters import Answers

# A comparison that rounding tips the other way changes an element outright, so a few may disagree.
_MOST_DISAGREEING = 0.02
_FEW_ELEMENTS = 8192


class _WithoutTorchCode(OneProcess):
    """Puts a smooth function of all its inputs in the place of torch code.

    That is the same code on both sides, and a decomposition could turn the last bit of an input into another basis.
    """

    def bind_torch_code(self, method: Method, code: TorchCode, runners: Sequence[StageRunner]) -> list[Call]:
        return [partial(self._run, method, code, runners)]

    def _run(self, method: Method, code: TorchCode, runners: Sequence[StageRunner]) -> None:
        for runner in runners:
            for position, member in enumerate(runner.members):
                given = (runner.read(position, key) for key in active(code.reads, runner.variant))
                inputs = [torch.as_tensor(value, dtype=torch.float64, device="cpu").nan_to_num() for value in given]
                view = shapes.viewed(member.shape, member.rule.matrix_view)
                for number, key in enumerate(active(code.writes, runner.variant), 1):
                    shape = shapes.domain_shape(view, domain) if (domain := domain_of(method, key)) else ()
                    terms = (x.tanh() if x.shape == shape else x.tanh().mean() for x in inputs)
                    result = sum(terms, torch.full(shape, number + len(inputs), dtype=torch.float64, device="cpu"))
                    result = (result / (1 + len(inputs))).to(
                        member.dtype_of(method.scratch[key].width if domain else None)
                    )
                    runner.write([(position, key, result.to(member.device))])


def trial_shapes(work: Work, sample: Member, kernel: Backend, needed: Iterable[tuple[Any, Shape]]) -> list[Shape]:
    """Small shapes that reach the `needed` parts of a kernel, each of which comes with a shape that does."""
    # Ragged rows, and rows of whole vectors in every format: a kernel has a loop for each.
    sizes = [(5, 67), (kernel.flat_block // 304 + 2, 304)]
    has_lead = work.rule.sweeps_last_axes and len(sample.shape) > 2
    trials: list[Shape] = [
        (2, *size) if has_lead else size if len(sample.shape) > 1 else (math.prod(size),) for size in sizes
    ]
    for part, shape in needed:
        if not any(part in kernel.parts_for(trial) for trial in trials):
            trials.append(_shrunk(shape, kernel, part))
    return trials


def _shrunk(shape: Shape, kernel: Backend, part: Any) -> Shape:
    for axis in sorted(range(len(shape)), key=shape.__getitem__, reverse=True):
        half = (*shape[:axis], (shape[axis] + 1) // 2, *shape[axis + 1 :])
        if _FEW_ELEMENTS < math.prod(shape) > math.prod(half) and part in kernel.parts_for(half):
            return _shrunk(half, kernel, part)
    return shape


@forks.one_thread_if_forked()
def check_kernel(work: Work, sample: Member, values: Values, kernel: Backend, trials: list[Shape]) -> None:
    """Raise UnavailableError if the kernel disagrees with eager on `trials`. `sample` is one of its real members."""
    generator = torch.Generator().manual_seed(0)
    # A warm-up starts at lr=0, where any kernel is right.
    values = {k: 0.01 if isinstance(v, torch.Tensor) or (v == 0 and v is not False) else v for k, v in values.items()}
    values |= work.method.shared_values(dict.fromkeys(work.rule.shared_states, 0.01), is_new=False)
    values |= {work.method.loss_key: 1.0} if work.method.loss_key else {}
    sample = replace(sample, stored=tuple(replace(stored, shape=None) for stored in sample.stored if stored.is_swept))
    sample.options = sample.options._replace(transposed=False, maximize=False)  # trials are made as the rule sees them
    members = [_member(work, sample, index, shape) for index, shape in enumerate(trials)]
    columns = _columns(work, members, generator)
    for count in (0.0, 20.0):
        for tensor in columns[STEP_COLUMN]:
            tensor.fill_(count)
        for tensor in columns.get(GRADIENT_COLUMN, ()):
            tensor.copy_(torch.randn(tensor.shape, generator=generator, device="cpu"))
        before, tried = ({c: [t.clone() for t in tensors] for c, tensors in columns.items()} for _ in range(2))
        squares = _run(EAGER, work, members, columns, values), _run(kernel, work, members, tried, values)
        if not math.isclose(*squares, rel_tol=1e-3):
            raise UnavailableError("the kernel failed its self-check: it disagrees with eager on the gradient norm")
        for stored in (*sample.stored, state.STEP):
            for position, member in enumerate(members):
                old, expected, found = (_value(stored, c, position, member.shape) for c in (before, columns, tried))
                if not _agrees(stored, sample, old, expected, found):
                    raise UnavailableError(
                        f"the kernel failed its self-check: it disagrees with eager on '{stored.name}'"
                    )
        for member in members:
            member.new = frozenset()


def _member(work: Work, sample: Member, index: int, shape: Shape) -> Member:
    param = torch.empty(shape, dtype=sample.dtype.to_real(), device=work.device)
    if param.ndim > 1 and any(form.order != "plain" for _, form in work.formats):
        param = param.mT.contiguous().mT
    known = shapes.facts(work.rule, work.method, shape, sample.dtype.to_real())
    kept = {
        key
        for key, fact in work.method.facts.items()
        if fact.state or fact.name == "product_eps" or math.isnan(known[key])
    }
    facts = known | {key: sample.facts[key] for key in kept}
    return replace(sample, param=param, index=index, group=0, facts=facts, new=frozenset(work.rule.states))


def _columns(work: Work, members: list[Member], generator: torch.Generator) -> Columns:
    columns: Columns = {}
    for member in members:
        # Small weights, so that an update shows even in 16 bits.
        member.param.copy_(0.01 * torch.randn(member.shape, generator=generator, device="cpu"))
        for stored in (*member.stored, state.STEP):
            entries = state.create(member, stored)
            columns.setdefault(stored.column, []).append(entries[stored.key] if stored.key else member.param)
            if stored.extra_key:
                columns.setdefault(stored.column + 1, []).append(entries[stored.extra_key])
        if gradient := dict(work.formats).get(GRADIENT_COLUMN):
            columns.setdefault(GRADIENT_COLUMN, []).append(torch.empty_like(member.param, dtype=gradient.dtype))
    return columns


def _run(backend: Backend, work: Work, members: list[Member], columns: Columns, values: Values) -> float:
    """Run one step on a back end, and return the sum of the gradients' squares."""
    rule, method = work.rule, work.method
    pointers = array("q", map(torch.Tensor.data_ptr, columns.get(GRADIENT_COLUMN, ())))
    answers = Answers({key: [values[key]] for key in method.numbers}, values)
    runner = backend.make_runner(work, members, Inputs(answers, gradient_factor=0.5))
    Scratch([runner]).allocate()
    runner.start(columns, pointers)
    squares = 0.0
    if pointers:
        runner.measure_gradients()
        squares = float(runner.total(GRADIENT_SQUARES))
    runner.write_numbers()
    run_stages(rule, method, [runner], _WithoutTorchCode())
    runner.finish()
    return squares


def _value(stored: Stored, columns: Columns, position: int, shape: shapes.Shape) -> torch.Tensor:
    extra = columns[stored.column + 1][position] if stored.extra_key else None
    return formats.load(stored.format, columns[stored.column][position], extra, torch.float64, shape).cpu()


def _agrees(stored: Stored, sample: Member, old: torch.Tensor, expected: torch.Tensor, found: torch.Tensor) -> bool:
    arithmetic = torch.finfo(storage.arithmetic_dtype(sample.dtype)).eps
    spacing = 0.13 if stored.format.code else torch.finfo(stored.format.dtype).eps
    change = (expected - old).abs().nan_to_num(0.0, 0.0)
    roundings = 16 if stored.domain == "elements" else 512  # other state holds sums, which differ in their order
    allowed = 1e-3 * (change + change.mean()) + max(spacing, roundings * arithmetic) * expected.abs()
    agrees = ((found - expected).abs() <= allowed) | (found == expected) | (found.isnan() & expected.isnan())
    return bool((~agrees).sum() <= _MOST_DISAGREEING * agrees.numel())
