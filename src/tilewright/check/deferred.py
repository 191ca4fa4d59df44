"""Launches whose addresses have been checked, and whose results wait until something needs them.

This is what lets a bounds-only check skip arithmetic and still never act on a wrong value.
The queue belongs to the process, since a result may be read after its check has ended.
"""

import _thread
import threading
from collections.abc import Callable, Set
from dataclasses import dataclass

from tilewright.capture.launch import Pointer
from tilewright.check.job import Job
from tilewright.cpu import memory
from tilewright.cpu.memory import Access

# A waiting launch keeps its tensors alive. Past either limit, the oldest one runs.
MAX_LAUNCHES = 1024
MAX_HELD_BYTES = 8 << 30


@dataclass(frozen=True, eq=False)
class _Waiting:
    job: Job
    run: Callable[[], object]


_queue: list[_Waiting] = []
_lock = threading.RLock()


def defer(job: Job, run: Callable[[], object]) -> None:
    """Calls `run` when the results of `job` are needed, or before its inputs change."""
    if not job.writes:
        return
    with _lock:
        if _queue and _queue[-1].job.launch == job.launch and job.reads.isdisjoint(job.writes):
            return  # running it twice would give the same
        _queue.append(_Waiting(job, run))
        if not _watch(job.reads | job.writes):
            _run(_with_predecessors([_queue[-1]]))  # torch could use this memory unannounced
        while len(_queue) > 1 and (len(_queue) > MAX_LAUNCHES or _held_bytes() > MAX_HELD_BYTES):
            _run(_queue[:1])


def settle(reads: Set[int], writes: Set[int]) -> None:
    """Runs what must come before an action that reads and writes these storages."""
    with _lock:
        _run(_with_predecessors([w for w in _queue if _conflicts(w.job, reads, writes)]))


def any_waiting() -> bool:
    return bool(_queue)


def settle_all() -> None:
    with _lock:
        _run(list(_queue))


def _conflicts(job: Job, reads: Set[int], writes: Set[int]) -> bool:
    return bool(job.writes & (reads | writes) or job.reads & writes)


def _with_predecessors(wanted: list[_Waiting]) -> list[_Waiting]:
    chosen: list[_Waiting] = []
    reads: set[int] = set()
    writes: set[int] = set()
    for waiting in reversed(_queue):
        if waiting in wanted or _conflicts(waiting.job, reads, writes):
            chosen.insert(0, waiting)
            reads |= waiting.job.reads
            writes |= waiting.job.writes
    return chosen


def _run(launches: list[_Waiting]) -> None:
    for waiting in launches:
        _forget(waiting)
        waiting.run()


def _forget(waiting: _Waiting) -> None:
    _queue.remove(waiting)
    _watch(waiting.job.reads | waiting.job.writes)


def _watch(storages: Set[int]) -> bool:
    """Asks to hear of the uses of `storages` that matter to the queue as it is now."""
    known = True
    for address in storages:
        accesses: tuple[Access, ...] = ()
        if any(address in waiting.job.writes for waiting in _queue):
            accesses = tuple(Access)
        elif any(address in waiting.job.reads for waiting in _queue):
            accesses = (Access.UPDATE, Access.OVERWRITE)
        known &= memory.watch(address, accesses)
    return known


def _held_bytes() -> int:
    tensors = (a for waiting in _queue for a in waiting.job.arguments if isinstance(a, Pointer))
    return sum({tensor.storage_address: tensor.storage_bytes for tensor in tensors}.values())


def _before_torch_uses(address: int, access: Access) -> None:
    try:
        with _lock:
            for waiting in reversed(_queue[:] if access == Access.OVERWRITE else []):
                if waiting.job.writes == {address}:
                    _forget(waiting)  # nothing will ever see its results
                elif address in waiting.job.reads:
                    break
            settle({address}, set() if access == Access.READ else {address})
    except KeyboardInterrupt:
        _thread.interrupt_main()  # an exception cannot pass through torch


memory.watched_use_listeners.append(_before_torch_uses)
