"""The one loop over a method's stages, for kernels, eager, the functional form and the self-check."""

from collections.abc import Sequence
from typing import Any

import torch

from optdsl.runtime.backend.runner import StageRunner, as_float64
from optdsl.runtime.rule.description import Method, Rule, Stage, TorchCode, Values


class OneProcess:
    """The work between two stages, when every parameter is whole and here. `ManyProcesses` adds the collectives."""

    def complete_reductions(self, index: int) -> None:
        """Join the partial results that other ranks hold after this stage. Here there are none."""

    def add_up(self, terms: list[list[Any]]) -> list[Any]:
        """The sum of each list, in float64 where a term is a tensor."""
        # A list: Python ignores a Ctrl-C that arrives while it closes an unfinished generator.
        if tensors := [term for each in terms for term in each if isinstance(term, torch.Tensor)]:
            device = tensors[0].device
            terms = [[as_float64(term, device) for term in each] for each in terms]
        return [sum(each[1:], each[0]) if each else 0.0 for each in terms]

    def run_torch_code(self, method: Method, code: TorchCode, runners: Sequence[StageRunner]) -> None:
        for runner in runners:
            runner.run_torch_code(code)


_ONE_PROCESS = OneProcess()


def run_stages(
    rule: Rule, method: Method, runners: Sequence[StageRunner], between: OneProcess = _ONE_PROCESS
) -> Values:
    """Take all runners through each stage before the next, since a total needs them all. Returns the totals."""
    totals: Values = {}
    for index, stage in enumerate(method.stages):
        # Even with no profiler running, a range costs as much as a small tensor's whole step.
        if torch.autograd.profiler._is_profiler_enabled and runners:
            with torch.profiler.record_function(f"{rule.name}.{method.name}: stage {index}"):
                _run_stage(method, index, stage, runners, between, totals)
        else:
            _run_stage(method, index, stage, runners, between, totals)
    return totals


def _run_stage(
    method: Method, index: int, stage: Stage, runners: Sequence[StageRunner], between: OneProcess, totals: Values
) -> None:
    for runner in runners:
        runner.run_stage(index, totals)
    between.complete_reductions(index)
    if stage.totals:
        terms = [[r.total(total.term) for r in runners if total.when(r.variant)] for total in stage.totals]
        totals.update(zip((total.key for total in stage.totals), between.add_up(terms), strict=True))
    if code := stage.torch_code:
        between.run_torch_code(method, code, [runner for runner in runners if code.when(runner.variant)])
