"""Carries a check into the processes that `multiprocessing` starts, and their reports back."""

import contextlib
import functools
import json
import multiprocessing.spawn
import os
import re
import shlex
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.capture.patching import replaced
from tilewright.check.report import Report

_PYTHON = re.compile(r"(^|\s)(?!-)(\S*/)?(python[\d.]*|pytest|torchrun)(\s|$)|^\S+\.py(\s|$)")
# These either report back or make a report of their own. The last is a pytest-xdist worker.
_CHECKED = re.compile(r"from multiprocessing|\s-m tilewright\s|--tilewright|sys\.stdin\.readline")

_listeners: list[Callable[[str], None]] = []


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


@contextlib.contextmanager
def on_unchecked_child(notify: Callable[[str], None]) -> Iterator[None]:
    """Hears a notice for each Python that is started in a way that carries no check along."""
    _start_auditing()
    _listeners.append(notify)
    try:
        yield
    finally:
        _listeners.remove(notify)


@functools.cache  # an audit hook cannot be removed
def _start_auditing() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, details: tuple[Any, ...]) -> None:
    if event not in ("subprocess.Popen", "os.system") or not _listeners:
        return
    words = details[0] if event == "os.system" else details[1]
    if isinstance(words, str | bytes | os.PathLike):
        words = [words]
    texts = [os.fsdecode(word) for word in words]
    if _PYTHON.search(plain := " ".join(texts)) and not _CHECKED.search(plain):
        command = textwrap.shorten(plain if len(texts) == 1 else shlex.join(texts), 200)
        _listeners[-1](
            f"another Python was started, whose kernels were NOT CHECKED: `{command}`; "
            "run it under `tilewright check` too"
        )
