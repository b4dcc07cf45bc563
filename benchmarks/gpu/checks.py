"""A worker for the tests that are marked `gpu`. It takes them in the order of what they would tell."""

import re
import sys
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu.ledger import FAILED, PASSED, SKIPPED, Ledger, Result
from benchmarks.gpu.workers import end_if_the_device_is_lost

# By a part of their ids. Tests that match none come between these and the last, which go through every rule.
FIRST = (
    "test_triton_is_the_default_and_follows_torch",  # a launch, and the tables' way to the device
    "test_exact_operations",
    "test_every_storage_format",
    "test_tiles.py",
    "test_real_shapes",  # races show only among many programs
    "test_graphs.py",
    "test_on_a_stream",
    "test_a_group_with_gloo_and_nccl",
)
LAST = ("test_every_rule_and_method", "never_waits", "test_the_contract", "test_triton_on_a_gpu")


def rank(test_id: str) -> int:
    places = (*enumerate(FIRST), *enumerate(LAST, len(FIRST) + 1))
    return next((place for place, part in places if part in test_id), len(FIRST))


class Plugin:
    """Runs the tests that no other worker has begun."""

    def __init__(self, ledger: Ledger, device: str) -> None:
        self._ledger, self._device = ledger, device
        self._result: Result = {}
        self.could_not_collect = False

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = sorted(session.items, key=lambda item: rank(item.nodeid))
        for index in self._ledger.take_turns([item.nodeid for item in items]):
            self._result = {"outcome": PASSED}
            if self._device == "cpu":
                _move_to_the_cpu(items[index])
            items[index].ihook.pytest_runtest_protocol(item=items[index], nextitem=None)
            if self._result["outcome"] == FAILED:
                end_if_the_device_is_lost(self._device, self._result["detail"])
            self._ledger.record(index, self._result)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self._result["outcome"] != FAILED:
            self._result = {"outcome": FAILED if report.failed else SKIPPED, "detail": report.longreprtext}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.could_not_collect |= report.failed


def _move_to_the_cpu(item: Any) -> None:
    """A test that takes its device as an argument can be rehearsed. The others stay skipped."""
    if hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda":
        item.callspec.params["device"] = "cpu"
        item.own_markers = [marker for marker in item.own_markers if marker.name != "skip"]


def main(folder: str, device: str, keywords: str) -> int:
    # Other files may import packages that are not installed.
    files = [
        p for p in sorted(Path("tests").rglob("test_*.py")) if re.search(r"mark\.gpu|DEVICES", p.read_text("utf-8"))
    ]
    plugin = Plugin(Ledger(Path(folder)), device)
    quiet = ["-q", "--tb=short", "--disable-warnings", "-rE", "-p", "no:cacheprovider"]
    status = pytest.main([*map(str, files), "-m", "gpu", "-k", keywords, *quiet], [plugin])
    return int(plugin.could_not_collect or status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
