"""Checks on tensors of every layout and dtype, and on tensors that change between steps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from optdsl.testing._closeness import require_close
from optdsl.testing._subject import Run, Shape, Subject
from optdsl.testing._verdicts import (
    SkippedError,
    require,
    require_same,
    snapshot,
    tensors_in,
)

_FILLER = 7.0  # around and between a view's elements


def reversed_strides(tensor: Tensor) -> Tensor:
    axes = list(reversed(range(tensor.ndim)))
    return tensor.detach().permute(axes).contiguous().permute(axes)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _with_gaps(tensor: Tensor) -> Tensor:
    return tensor.new_full((*tensor.shape, 2), _FILLER)[..., 1].copy_(tensor)


def _misaligned(tensor: Tensor) -> Tensor:
    return tensor.new_full((tensor.numel() + 64,), _FILLER)[1 : 1 + tensor.numel()].view(tensor.shape).copy_(tensor)


def _odd_unit_axis(tensor: Tensor) -> Tensor:
    return tensor.as_strided(
        tensor.shape, [5 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    )


def layouts(subject: Subject) -> None:
    """The result does not depend on how parameters, gradients and state lie in memory."""
    usual = subject.shapes[0]
    cases: list[tuple[str, Shape, Callable[[Tensor], Tensor], bool]] = [
        ("0-dim", (), torch.clone, True),
        ("empty", (0, 4), torch.clone, True),
        ("a misaligned view of a flat buffer", usual, _misaligned, True),
        ("an axis of size 1 with any stride", (9, 1), _odd_unit_axis, True),
        ("channels_last", (4, 3, 2, 5), _channels_last, False),
        ("transposed", usual, reversed_strides, False),
        ("sliced with gaps", usual, _with_gaps, False),
    ]
    for label, shape, lay_out, is_ordinary in cases:
        with subject.case(label):
            subject.need(shape)
            _compare_layout(subject, shape, lay_out, is_ordinary)
    steps = subject.enough(3)
    expected = subject.run().step(steps)
    with subject.case("a gradient with other strides"):
        run = subject.run().step(steps - 2)
        run.is_ordinary = False
        for lay_out in (reversed_strides, _with_gaps):
            run.feed()
            for param in run.params:
                param.grad = None if param.grad is None else lay_out(param.grad)
            run.apply()
        require_close(run, expected, "it differs from a contiguous one")
    with subject.case("state with other strides"):
        run = subject.run().step()
        run.is_ordinary = False
        _replace_state(run, reversed_strides)
        require_close(run.step(steps - 1), expected, "it differs from contiguous state")


def _compare_layout(subject: Subject, shape: Shape, lay_out: Callable[[Tensor], Tensor], is_ordinary: bool) -> None:
    view, neighbour = lay_out(subject.param(shape).detach()), subject.shapes[1]
    run = subject.run([Parameter(view), subject.param(neighbour, 1)])
    run.is_ordinary = is_ordinary
    buffer = view if view._base is None else view._base
    before, steps = buffer.clone(), subject.enough(3)
    expected = subject.run([subject.param(shape), subject.param(neighbour, 1)]).step(steps)
    require_close(run.step(steps), expected, "it differs from a contiguous one")
    require(run.params[0].data_ptr() == view.data_ptr(), "the parameter no longer lies in its buffer")
    view.copy_(run.start[0])
    require_same(buffer, before, "memory beside the parameter was written")


def dtypes(subject: Subject) -> None:
    """Dtypes can be mixed in a group, a gradient can have its own, and complex numbers are pairs of reals."""
    subject.omissions += [f"left out, {dtype}: the constructor refuses it" for dtype in subject.refused_dtypes]
    reals = [dtype for dtype in subject.dtypes if not dtype.is_complex]
    steps = subject.enough(3)
    if reals:
        with subject.case("mixed in one group"):
            _mix_dtypes(subject, reals)
    if torch.bfloat16 in reals:
        with subject.case("a float32 gradient of a bfloat16 parameter"):
            run, expected = (subject.run(subject.params([torch.bfloat16])) for _ in range(2))
            wide = run.params[0]
            wide.grad_dtype = None
            for _ in range(steps):
                run.feed()
                wide.grad = None if wide.grad is None else wide.grad.float()
                run.apply()
            require_close(run, expected.step(steps), "it differs from the same in bfloat16")
    for dtype in (dtype for dtype in subject.dtypes if dtype.is_complex):
        with subject.case(str(dtype)):
            shape = subject.shapes[0]
            subject.need((*shape, 2), dtype.to_real())
            run = subject.run([subject.param(shape, 0, dtype)]).step(steps)
            expected = subject.run([subject.param((*shape, 2), 0, dtype.to_real())]).step(steps)
            require_close(run, expected, "it differs from pairs of reals")
    if subject.device.type != "cpu":
        with subject.case("several devices in one group"):
            params = subject.params()
            params[0].data = params[0].data.cpu()
            params[1].data = params[1].data.to(f"{subject.device.type}:{torch.accelerator.device_count() - 1}")
            run = (subject.run(params, backend="auto") if subject.has_backends else subject.run(params)).step(steps)
            require_close(run, subject.run().step(steps), "it differs from one device")


def _mix_dtypes(subject: Subject, reals: Sequence[torch.dtype]) -> None:
    # Few steps: in later ones, a rule that sums over the model passes the rounding of 16-bit weights on to all.
    steps = subject.enough(2)
    run = subject.run(subject.params(reals)).step(steps)
    require([param.dtype for param in run.params[:-1]] == reals, "a parameter's dtype was changed")
    wide = subject.dtype if subject.dtype.itemsize >= 4 else min(reals, key=lambda dtype: torch.finfo(dtype).eps)
    expected, disturbed = (subject.run(subject.params([wide] * len(reals))) for _ in range(2))
    for _ in range(steps):
        _disturb_state(disturbed.step(), like=run)
    require(run.has_moved, "no weight moved")
    require_close(run, expected.step(steps), f"it differs from {wide}", disturbed)


def _disturb_state(run: Run, like: Run) -> None:
    """Move the state as far as any rounding would, wherever the other run keeps it in 16 bits."""
    generator = torch.Generator().manual_seed(run.steps)
    for param, other in zip(run.params, like.params, strict=True):
        state = run.state_of(param)
        for key, narrow in like.state_of(other).items():
            if key in state and getattr(narrow, "dtype", None) in (torch.bfloat16, torch.float16):
                noise = 2 * torch.rand(narrow.shape, generator=generator, device="cpu") - 1
                state[key].mul_(1 + torch.finfo(narrow.dtype).eps * noise.to(narrow.device))


def _replace_state(run: Run, change: Callable[[Tensor], Tensor]) -> None:
    for state in map(run.state_of, run.params):
        state.update({key: change(value) for key, value in state.items() if isinstance(value, Tensor)})


def _move_weights(run: Run) -> Sequence[Tensor]:
    old = [param.data for param in run.params]
    for param in run.params:
        param.data = param.data.clone()
    return old


def _move_state(run: Run) -> Sequence[Tensor]:
    old = tensors_in([run.state_of(param) for param in run.params])
    _replace_state(run, torch.clone)
    return old


def _move_dicts(run: Run) -> Sequence[Tensor]:
    old = tensors_in([run.state_of(param) for param in run.params])
    for param in run.params:
        if run.state_of(param):
            run.optimizer.state[param] = snapshot(run.state_of(param))
    return old


def _move_gradients(run: Run) -> Sequence[Tensor]:
    old = tensors_in([param.grad for param in run.params])
    run.optimizer.zero_grad()
    return old


class _Unknown(Tensor):
    """A subclass may keep its values anywhere, or mean something else by them."""


def moved_tensors(subject: Subject) -> None:
    """Weights, gradients and state may be replaced between steps, and the old memory is never touched again."""
    steps = subject.enough(4)
    expected = subject.run().step(steps)
    moves = {
        "p.data = ...": _move_weights,
        "new gradient tensors": _move_gradients,
        "new state tensors": _move_state,
        "new state dicts": _move_dicts,
    }
    for label, move in moves.items():
        with subject.case(label):
            run = subject.run().step(2)
            old = [tensor.fill_(_FILLER) for tensor in move(run)]  # kept, so that a stale pointer does no real harm
            before = snapshot(old)
            run.step(steps - 2)
            require_same(old, before, "the old memory was written")
            require_same(run.contents(), expected.contents(), "the result differs")
    if subject.dtype is torch.float32 and torch.float64 in subject.dtypes:
        with subject.case("model.double()"):
            run = subject.run().step(2)
            torch.nn.ParameterList(run.params).double()
            require_close(run.step(steps - 2), expected, "it differs from float32")
    with subject.case("pruning rows with their state"):
        _prune(subject)
    with subject.case("a tensor subclass"):
        run = subject.run([param.detach().as_subclass(_Unknown).requires_grad_() for param in subject.params()])
        run.is_ordinary = False
        require_close(run.step(steps), expected, "it differs from a plain tensor")
        require(run.backends_used <= {"eager"}, "it reached a kernel")


def _prune(subject: Subject) -> None:
    if not (shape := subject.shapes[0]):
        raise SkippedError("parameters have no rows")
    subject.need((shape[0] - 1, *shape[1:]))
    run = subject.run().step(2)
    param, state = run.params[0], run.state_of(run.params[0])
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    if any(value.ndim > 1 and min(value.shape) > 1 and value.shape != shape for value in tensors.values()):
        raise SkippedError("the state has matrices of other shapes, which cannot be cut by rows")
    old = {key: value for key, value in tensors.items() if value.shape[:1] == shape[:1]}
    # Views keep the address, so only the shape tells that the last row is no longer the optimizer's.
    state.update({key: value[:-1] for key, value in old.items()})
    whole, param.grad = param.data, None
    param.data = whole[:-1]
    rest = [tensor[-1] for tensor in (whole, *old.values())]
    before, kept = snapshot(rest), snapshot(param)
    run.step(subject.enough(2))
    require_same(rest, before, "the row that was cut off was written")
    require(param.isfinite().all() and not torch.equal(param, kept), "the other rows were not updated")
