"""Checks of saving, loading and copying."""

import copy
import importlib.util
import io
import pickle
from collections import UserList
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ExponentialLR

from optdsl.testing._closeness import require_close
from optdsl.testing._subject import Run, Subject, innermost
from optdsl.testing._tensors import reversed_strides
from optdsl.testing._verdicts import (
    SkippedError,
    require,
    require_error,
    require_same,
    snapshot,
)

_STEPS = 8  # past the first period of a wrapper and the warm-up of a rectified rule


def _through_a_file(value: Any, device: str | None = None) -> Any:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location=device)


def _everything(run: Run) -> dict[str, Any]:
    return {"weights": snapshot(run.params), **snapshot(run.optimizer.state_dict())}


def resume(subject: Subject) -> None:
    """Saving, loading and going on equals never stopping, bit for bit. `weights_only=True` reads the file."""

    def start() -> tuple[Run, list[ExponentialLR]]:
        run = subject.run(subject.params(subject.dtypes))
        return run, [ExponentialLR(run.optimizer, 0.9)] if subject.settings.get("lr") is not None else []

    def advance(run: Run, schedulers: list[ExponentialLR], until: int) -> Run:
        while run.steps < until:
            run.params[-1].requires_grad_(run.steps >= 4)  # it has no state yet in the checkpoints
            run.step()
            for scheduler in schedulers:
                scheduler.step()
        return run

    expected = _everything(advance(*start(), _STEPS))
    for stop in (0, 3):
        with subject.case(f"after {stop} steps"):
            (run, schedulers), (fresh, new) = start(), start()
            advance(run, schedulers, stop)
            saved, *rest = _through_a_file([run.optimizer.state_dict(), *(s.state_dict() for s in schedulers)], "cpu")
            run.continued_in(fresh, saved)
            for scheduler, state in zip(new, rest, strict=True):
                scheduler.load_state_dict(state)
            require_same(_everything(advance(fresh, new, _STEPS)), expected, "the result differs")
    with subject.case("counts"):
        for state in expected["state"].values():
            count = state.get("step", torch.zeros((), dtype=torch.float64))
            kind = count.dtype if isinstance(count, Tensor) else type(count).__name__
            require(kind is torch.float64, f"'step' is saved as {kind}, not as a float64 tensor")
    with subject.case("NumPy numbers and config objects in a group"):
        group: dict[str, Any] = {"milestones": UserList([1, 2])}
        if importlib.util.find_spec("numpy") and subject.settings.get("lr") is not None:
            group["lr"] = importlib.import_module("numpy").float64(subject.settings["lr"])
        _through_a_file(subject.run(group=group).step().optimizer.state_dict())


def loading(subject: Subject) -> None:
    """A load copies its input and replaces all state. One that does not fit is refused and changes nothing."""
    source = subject.run().step(2)
    saved = snapshot(source.optimizer.state_dict())
    expected = source.continued_in(subject.run(), snapshot(saved)).step(2)
    with subject.case("the input"):
        given = snapshot(saved)
        source.continued_in(subject.run(), given).step(2)
        require_same(given, saved, "later steps wrote into it")
    with subject.case("other strides"):
        given = snapshot(saved)
        for state in given["state"].values():
            state.update({key: reversed_strides(value) for key, value in state.items() if isinstance(value, Tensor)})
        run = source.continued_in(subject.run(), given).step(2)
        require_same(run.contents(), expected.contents(), "the result differs")
    with subject.case("a group key that the file lacks"):
        run = source.continued_in(subject.run(group={"note": "kept"}), snapshot(saved))
        require(all(group.get("note") == "kept" for group in run.optimizer.param_groups), "it was dropped")
    with subject.case("over later state"):
        run = source.continued_in(subject.run().step(5), snapshot(saved)).step(2)
        require_same(_everything(run), _everything(expected), "some of it survived")
        unused = subject.run()
        run = unused.continued_in(run, snapshot(unused.optimizer.state_dict())).step(2)
        require_same(_everything(run), _everything(source), "some of it survived a checkpoint without state")
    for label, damage in (("a wrong shape", _cut_a_tensor), ("a parameter too few", _drop_a_parameter)):
        with subject.case(label):
            _require_clean_refusal(subject, saved, damage)
    with subject.case("hooks and the keyword `state_dict`"):
        _hooks(subject.run().step().optimizer)


def _cut_a_tensor(state_dict: dict[str, Any]) -> None:
    for state in reversed(state_dict["state"].values()):
        for key, value in state.items():
            if isinstance(value, Tensor) and value.numel() > 1:
                state[key] = value.flatten()[:-1]
                return
    raise SkippedError("there is no such state")


def _drop_a_parameter(state_dict: dict[str, Any]) -> None:
    state_dict["state"].pop(state_dict["param_groups"][-1]["params"].pop(), None)


def _require_clean_refusal(subject: Subject, saved: dict[str, Any], damage: Callable[[dict[str, Any]], None]) -> None:
    damage(given := snapshot(saved))
    for group in given["param_groups"]:
        group["note"] = "from the refused file"
    run = subject.run().step()
    require_error(lambda: run.optimizer.load_state_dict(given))
    require_same(_everything(run.step()), _everything(subject.run().step(2)), "the refused load changed something")


def _hooks(optimizer: torch.optim.Optimizer) -> None:
    calls = []

    def unwrap(_: object, state_dict: dict[str, Any]) -> Any:
        calls.append("load")
        return state_dict["wrapped"]

    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state_dict: {"wrapped": state_dict})
    optimizer.register_load_state_dict_pre_hook(unwrap)
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    saved = optimizer.state_dict()
    require("wrapped" in saved, "what a hook of state_dict() returned was dropped")
    optimizer.load_state_dict(state_dict=saved)
    require(calls == ["save", "load", "loaded"], f"the hooks that ran were {calls}")


def portability(subject: Subject) -> None:
    """A checkpoint moves between back ends and devices."""
    if not subject.has_backends:
        raise SkippedError("the optimizer has no choice of back end")
    here = subject.run().step(2)
    there = [subject.run(backend="auto" if here.backends_used == {"eager"} else "eager")]
    if subject.device.type != "cpu":
        there.append(subject.run([p.detach().cpu().requires_grad_() for p in subject.params()], backend="auto"))
    saved, expected = _through_a_file(here.optimizer.state_dict()), subject.run().step(4)
    for other in there:
        here.continued_in(other, snapshot(saved))
        require_same(_through_a_file(other.optimizer.state_dict(), "cpu"), _through_a_file(saved, "cpu"), "it changed")
        back = other.step().continued_in(subject.run(), _through_a_file(other.optimizer.state_dict())).step()
        require_close(back, expected, f"a step on {sorted(other.backends_used)} differs")


def copies(subject: Subject) -> None:
    """`copy.deepcopy` and `pickle` give an optimizer that goes on alike, and by itself."""
    expected = _everything(subject.run().step(_STEPS))
    for label, duplicate in (("deepcopy", copy.deepcopy), ("pickle", _pickled)):
        with subject.case(label):
            run = subject.run().step(2)
            before = _everything(run)
            twin = Run(subject, *duplicate((run.params, run.optimizer)))
            twin.steps = run.steps
            require_same(_everything(twin.step(_STEPS - 2)), expected, "the copy goes on differently")
            require_same(_everything(run), before, "a step of the copy changed the original")


def _pickled(pair: Any) -> Any:
    for optimizer in (pair[1], *innermost(pair[1])):
        try:
            pickle.dumps(type(optimizer))
        except (pickle.PicklingError, AttributeError):
            raise SkippedError(f"the class {type(optimizer).__name__} cannot be imported by its name") from None
    return pickle.loads(pickle.dumps(pair))
