"""Carries a check into the processes that `multiprocessing` starts, and their reports back."""

import contextlib
import json
import multiprocessing.spawn
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.capture.patching import replaced
from tilewright.check.report import Report


def _fresh_path() -> Path:
    return Path(tempfile.gettempdir()) / f"tilewright-{os.urandom(16).hex()}.jsonl"


@dataclass
class Spool:
    """A file to which children append as they go, because a child may end without notice."""

    path: Path = field(default_factory=_fresh_path)
    reader_pid: int = field(default_factory=os.getpid)
    _read_bytes: int = 0

    def send(self, report: Report) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, json.dumps(report.to_json()).encode() + b"\n")
        finally:
            os.close(descriptor)

    def receive(self) -> list[Report]:
        """What was sent since the last call."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._read_bytes)
                lines = [line for line in file if line.endswith(b"\n")]
        except FileNotFoundError:
            return []
        self._read_bytes += sum(map(len, lines))
        return [Report.from_json(json.loads(line)) for line in lines]


@dataclass(frozen=True)
class _CallWhenUnpickled:
    function: Callable[..., None]
    args: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., None], tuple[object, ...]]:
        return self.function, self.args


@contextlib.contextmanager
def first_in_spawned_children(function: Callable[..., None], *args: object) -> Iterator[None]:
    """Calls `function(*args)` in each spawned child, before it imports the user's script."""
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_with_call(name: str) -> dict[str, Any]:
        return {**prepare(name), "tilewright": _CallWhenUnpickled(function, args)}

    with replaced(multiprocessing.spawn, "get_preparation_data", prepare_with_call):
        yield
