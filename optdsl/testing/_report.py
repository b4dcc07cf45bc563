"""What `check_optimizer` returns."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    name: str
    claim: str
    """What the check tries to show, in a sentence."""
    status: Status
    reason: str = ""
    """Why it failed or was skipped. If it passed, the cases that it had to leave out."""


@dataclass(frozen=True)
class Report:
    optimizer: str
    results: tuple[Result, ...]
    backends_used: frozenset[str]
    """The back ends that ran on ordinary tensors. Empty for an optimizer that does not tell."""

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(result.status != "failed" for result in self.results)

    def __bool__(self) -> bool:
        return self.ok  # so that `assert check_optimizer(...)` can fail

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self.results}[name]

    def __str__(self) -> str:
        statuses = [result.status for result in self.results]
        counts = [
            f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped") if status in statuses
        ]
        where = f" on {', '.join(sorted(self.backends_used))}" if self.backends_used else ""
        width = max((len(result.name) for result in self.results), default=0)
        lines = [f"{self.optimizer}{where}: {', '.join(counts)}"]
        for result in self.results:
            status = "FAILED" if result.status == "failed" else result.status
            lines.append(f"  {status:<7}  {result.name:<{width}}  {result.claim}")
            lines += [f"  {'':<7}  {'':<{width}}    {line}" for line in result.reason.splitlines()]
        return "\n".join(lines)
