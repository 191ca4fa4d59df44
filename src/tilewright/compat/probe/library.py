"""The C interface of the native probe."""

import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p, py_object
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilewright.compat.torch.extension import load_extension
from tilewright.support.native import declared

EAGER, UNKNOWN_NODE = -1, -2  # in place of the scope in which a graph's node was captured
HIDDEN_SITE, TUNING_SITE = 1, 2  # mark the observer's own work, and an autotuner's trials
WAIT_SITE = 3  # of no work, but a call that waits for all of it

_T = TypeVar("_T")
_READER = (c_int64, c_int64, c_char_p, c_int64)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "tw_clear": (None, c_int64),
    "tw_site_address": (c_void_p,),
    "tw_scope": (c_int64,),
    "tw_set_scope": (None, c_int64),
    "tw_watch_ops": (None, c_char_p, c_char_p, c_bool),
    "tw_unwatch_ops": (None,),
    "tw_watch_places": (None, py_object, py_object, py_object),
    "tw_note_wait": (None, c_int64),
    "tw_simulate_launch": (None,),
    "tw_simulate_capture": (None, c_int64, c_void_p),
    "tw_simulate_replay": (None, c_int64),
    "tw_start_timing": (c_int, c_void_p),
    "tw_stop_timing": (None,),
    "tw_flush": (None, c_bool),
    "tw_lost": (c_int64,),
    **{f"tw_read_{what}": _READER for what in ("totals", "events", "name", "inputs", "outputs")},
}
_EVENT_FIELDS = (
    *("total", "visit", "stream", "start_ns", "end_ns", "submitted_ns"),
    *("overhead_ns", "ops", "nodes"),  # running totals, as in probe.h
)
_EVENT = np.dtype([(name, np.int64) for name in _EVENT_FIELDS])

_library: ctypes.CDLL | None = None


@dataclass(frozen=True)
class Total:
    """All the work that has one name and one origin."""

    scope: int  # for a graph's node, the scope of the replay
    captured_scope: int
    site: int  # of a Triton launch, or 0
    call: int  # of a torch op, or 0
    first: int  # whether this work is the first that the call submits
    name: str
    device: int
    untimed: int  # whether its times were lost
    line: int  # among `places.lines()`
    module: int  # among `places.module_paths()`
    backward: int
    count: int
    time_ns: int
    overlap_ns: int  # while the work before it on its stream still ran
    copied_bytes: int


def load(announce: Callable[[str], None]) -> None:
    global _library
    if _library is None:
        sources = Path(__file__).parent / "native"
        _library = declared(load_extension(sources, "the profiler", announce), _SIGNATURES)


def probe() -> ctypes.CDLL:
    assert _library is not None, "the probe is not loaded"
    return _library


@functools.cache
def with_gil(name: str, *types: Any) -> Any:
    """One of the probe's functions. `types` are those of the result and of the arguments."""
    return ctypes.PYFUNCTYPE(*types)((name, probe()))


def scope_reader() -> Callable[[], int]:
    """Gives this thread's scope without its visit, and is quick since it keeps the GIL."""
    return with_gil("tw_scope", ctypes.c_int32)


def as_overhead(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """The function's time is the profiler's own. Unlike a pause, this is cheap for each launch."""
    add, now = with_gil("tw_add_overhead", None, c_int64), time.perf_counter_ns

    def timed(argument: Any) -> _T:
        start_ns = now()
        result = function(argument)
        add(now() - start_ns)
        return result

    return timed


class SiteMarks(threading.local):
    """`site[0]` labels the work that this thread submits. Writing it is cheaper than a call."""

    def __init__(self) -> None:
        word = (ctypes.c_char * 8).from_address(probe().tw_site_address())
        self.site = memoryview(word).cast("B").cast("q")

    def hidden(self) -> contextlib.AbstractContextManager[None]:
        return self.marked(HIDDEN_SITE)

    @contextlib.contextmanager
    def marked(self, site: int) -> Iterator[None]:
        before, self.site[0] = self.site[0], site
        try:
            yield
        finally:
            self.site[0] = before


def read(what: str, number: int = 0) -> bytes:
    reader = getattr(probe(), f"tw_read_{what}")
    buffer = ctypes.create_string_buffer(reader(number, None, 0))
    reader(number, buffer, len(buffer))
    return buffer.raw


def totals() -> list[Total]:
    rows = np.frombuffer(read("totals"), np.int64).reshape(-1, len(fields(Total))).tolist()
    names = {n: read("name", n).decode(errors="replace") for n in {row[5] for row in rows}}
    return [Total(*row[:5], names[row[5]], *row[6:]) for row in rows]  # type: ignore[call-arg, arg-type]


def events() -> np.ndarray:
    """The timeline. `total` is an index into `totals()`."""
    return np.frombuffer(read("events"), _EVENT)
