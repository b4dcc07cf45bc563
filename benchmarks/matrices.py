"""Times Muon and its relatives beside torch's and pytorch-optimizer's, with every side's products in one dtype.

python -m benchmarks.matrices
python -m benchmarks.matrices --rules GramMuon --workloads experts --device cuda

"speed" is the fastest peer's time over this one's. "error" is the distance of a first step from the same in float64.
"""

import argparse
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import optdsl_generated
import torch
from torch import Tensor

from benchmarks import report
from benchmarks.peers import PEERS, Peer, Step
from benchmarks.timing import Contender, race
from benchmarks.workloads import WORKLOADS, Model
from optdsl.runtime.params import widths

Make = Callable[[list[torch.nn.Parameter]], Step]

_STEPS, _LR = 5, 0.02
_SHARED = {"lr": _LR, "weight_decay": 0.1, "ns_steps": _STEPS}
_MUON = _SHARED | {"momentum": 0.95, "nesterov": True}
SETTINGS: dict[str, dict[str, Any]] = {
    "Muon": _MUON,
    "GramMuon": _MUON,
    "NorMuon": _MUON | {"beta2": 0.95},
    "AdaMuon": _SHARED | {"momentum": 0.95, "nesterov": False, "eps": 1e-8},  # the peer cannot look ahead
}
_PEER_SETTINGS = SETTINGS | {"AdaMuon": _SHARED | {"betas": (0.95, 0.95), "eps": 1e-8}}
_LARGEST_ERROR = 0.3  # Beyond it a side takes other steps. AdaMuon's first is made of signs, of which a few flip.


def product_dtype(device: torch.device) -> torch.dtype:
    """A CPU without instructions for bfloat16 would emulate it, many times more slowly."""
    return torch.bfloat16 if widths.multiplies_bfloat16(device) else torch.float32


def make_ours(rule: str, params: list[torch.nn.Parameter]) -> Step:
    backend = "c" if params[0].is_cpu else "triton"
    step: Step = getattr(optdsl_generated, rule)(params, backend=backend, **SETTINGS[rule]).step
    return step


def make_peer(rule: str, peer: Peer, params: list[torch.nn.Parameter], **more: Any) -> Step:
    """Its products are in the dtype of ours, for which the classes have no argument."""
    step = Peer(peer.path, peer.arguments | _PEER_SETTINGS[rule] | more, peer.group).make(rule, params)
    dtype = product_dtype(params[0].device)
    if not peer.path.startswith("pytorch_optimizer"):
        return step if dtype is torch.bfloat16 else mock.patch.object(torch.Tensor, "bfloat16", _float_copy)(step)
    name = "zero_power_via_gram_newton_schulz" if "ns_method" in more else "zero_power_via_newton_schulz_5"
    cls = getattr(importlib.import_module("pytorch_optimizer"), peer.path.partition(":")[2])
    for module in {inspect.getmodule(base) for base in cls.__mro__}:
        if iteration := getattr(module, name, None):
            step = mock.patch.object(module, name, functools.partial(iteration, dtype=dtype))(step)
    return step


def _float_copy(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True)


def peers(rule: str) -> Iterator[tuple[str, Make]]:
    for peer in PEERS[rule]:
        yield peer.name, functools.partial(make_peer, rule, peer)
        if rule == "GramMuon" and peer.path.startswith("pytorch_optimizer"):
            gram = functools.partial(make_peer, rule, peer, ns_method="gram_newton_schulz")
            yield peer.name.replace("optimizer", "optimizer gram"), gram


def exact_first_step(rule: str, gradient: Tensor) -> Tensor:
    """Where a weight of zero lands, with the iteration taken on the singular values in float64."""
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(_STEPS):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    update: Tensor = left * values @ right
    if rule == "AdaMuon":
        return -_LR * 0.2 * update.sign()
    rows, columns = gradient.shape
    if rule == "NorMuon":
        update = torch.nn.functional.normalize(update) * (update.norm() / rows**0.5)
    return update * (-_LR * float(max(1, rows / columns) ** 0.5))


def first_step_error(make: Make, gradients: list[Tensor], expected: Tensor) -> float:
    params = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient.clone()
    make(params)()
    found = torch.cat([param.detach().flatten() for param in params])
    return float((found - expected).norm() / expected.norm())


def run_case(rule: str, model: Model, device: torch.device, seconds: float) -> str:
    model.new_gradients()
    gradients = [param.grad.clone() for param in model.params if param.grad is not None]
    if rule == "AdaMuon":  # Ours takes the momentum's signs and the peer does not, so they agree only on signs.
        gradients = [gradient.sign() for gradient in gradients]
    expected = torch.cat([exact_first_step(rule, gradient).flatten() for gradient in gradients])

    contenders, errors = [], {}
    for name, make in (("optdsl", functools.partial(make_ours, rule)), *peers(rule)):
        try:
            errors[name] = first_step_error(make, gradients, expected)
        except ImportError as error:
            print(f"  {name} is left out: {error}")
            continue
        if not errors[name] <= _LARGEST_ERROR:
            raise SystemExit(f"{rule} of {name} is {errors[name]:.0%} from float64; there is no point timing it")
        contenders.append(Contender(name, make(model.params), model.new_gradients, "peer" if contenders else "ours"))
        for _ in range(2):
            contenders[-1].timed(device)
    race(contenders, device, seconds)

    fastest = min((contender.median for contender in contenders[1:]), default=float("nan"))
    lines = [f"  {'':32}{'ms':>9}{'spread':>8}{'speed':>8}{'error':>8}"]
    lines += [
        f"  {c.name:32}{1e3 * c.median:9.2f}{c.spread:8.0%}{fastest / c.median:8.2f}{errors[c.name]:8.1%}"
        for c in contenders
    ]
    return "\n".join(lines)


def main() -> None:
    of_matrices = [name for name, shapes in WORKLOADS.items() if all(len(shape) == 2 for shape in shapes)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rules", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument(
        "--workloads", nargs="+", default=["gpt2-block", "narrow-blocks", "lora-200", "experts"], choices=of_matrices
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=5.0, help="of timing for each case")
    arguments = parser.parse_args()

    print(report.machine(arguments.device))
    print(f"All sides take their products in {product_dtype(arguments.device)}.")
    for workload in arguments.workloads:
        model = Model(WORKLOADS[workload], torch.float32, arguments.device)
        for rule in arguments.rules:
            print(f"\n{rule} on {workload}")
            print(run_case(rule, model, arguments.device, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
