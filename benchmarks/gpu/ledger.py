"""A folder through which processes share out a list of tasks, and leave their results."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]  # an "outcome", and a "detail" or figures
PASSED, FAILED, SKIPPED, OUT_OF_TIME = "passed", "failed", "skipped", "out of time"


@dataclass(frozen=True)
class Ledger:
    """Every worker must come with the same tasks, in the same order."""

    folder: Path

    def take_turns(self, names: list[str]) -> Iterator[int]:
        """Yields the index of the first task that nobody has begun, until there is none."""
        self._write("tasks", names)
        for index in range(len(names)):
            try:
                (self.folder / f"{index}.begun").symlink_to(str(os.getpid()))  # atomic, and it says by whom
            except FileExistsError:
                continue
            yield index

    def record(self, index: int, result: Result) -> None:
        self._write(f"{index}.result", result)

    def _write(self, name: str, content: Any) -> None:
        (draft := self.folder / f"{os.getpid()}.draft").write_text(json.dumps(content))
        draft.replace(self.folder / name)

    def _read(self, name: str) -> Any:
        return json.loads(path.read_text()) if (path := self.folder / name).exists() else None

    def results(self) -> list[tuple[str, Result | None]]:
        return [(name, self._read(f"{index}.result")) for index, name in enumerate(self._read("tasks") or ())]

    def running(self, pid: int) -> tuple[int, float] | None:
        """The task that this process has begun and not finished, and for how many seconds."""
        for path in self.folder.glob("*.begun"):
            if not path.with_suffix(".result").exists() and path.readlink().name == str(pid):
                return int(path.stem), time.time() - path.lstat().st_mtime
        return None
