"""The launches that pending work becomes. Work that is like earlier work takes the same ones."""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.capture import tables
from tilewright.compat.fast.layouts import overlaps_of
from tilewright.compat.torch.storages import are_last
from tilewright.fuse.batch import Batch
from tilewright.fuse.explain import Made, conflict_text, made_of
from tilewright.fuse.order import order_of
from tilewright.fuse.partition import partition
from tilewright.fuse.pending import Pending
from tilewright.fuse.pointwise.chain import Chain, levels_of
from tilewright.fuse.work import MAX_PROGRAMS, Call, Cell, Memory, Solitary, Step, Work
from tilewright.hardware import Gpu

_MAX_PROGRAMS_TOGETHER = 4 * MAX_PROGRAMS
_MAX_REMEMBERED_WORDS, _WORDS_PER_SCHEDULE = 1 << 19, 1 << 9


@dataclass
class Schedule:
    size_words: int
    actions: list[Callable[[Pending], object]] = field(default_factory=list)
    made: list[Made] = field(default_factory=list)
    batches: list[tuple[Batch, list[Call]]] = field(default_factory=list)


class _Key:
    """Its parts are long, so it is hashed once, and the layout by its digest."""

    def __init__(self, parts: tuple[object, ...], digest: int, layout: bytes) -> None:
        self._all, self._hash = (parts, layout), hash((parts, digest))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._all == other._all


_lock = threading.Lock()
_schedules: dict[Hashable, Schedule] = {}  # the least recently used first


def schedule_of(pending: Pending, device: int, gpu: Gpu, cause: str | None) -> Schedule:
    """`cause` says why the first launch is not part of an earlier one."""
    dropped = are_last(pending.by_address, pending.temporaries)
    entries = tuple(pending.entries), pending.marks.tobytes()
    layout = overlaps_of(pending.words, pending.extents)
    key = _Key((tables.compilation_key(device), cause, *entries, bytes(dropped)), *layout)
    with _lock:
        schedule = _schedules.pop(key, None)
    if is_new := schedule is None:
        gone = {at for at, is_gone in zip(pending.temporaries, dropped, strict=True) if is_gone}
        schedule = _plan(pending, gone, device, gpu, cause)
    with _lock:
        _schedules[key] = schedule
        size_words = sum(each.size_words for each in _schedules.values()) if is_new else 0
        while size_words > _MAX_REMEMBERED_WORDS and len(_schedules) > 1:
            size_words -= _schedules.pop(next(iter(_schedules))).size_words
    return schedule


def _plan(
    pending: Pending, dropped: set[int], device: int, gpu: Gpu, cause: str | None
) -> Schedule:
    work = list(pending.work())
    order = order_of([piece.spans for piece in work])
    schedule = Schedule(len(pending.words) + _WORDS_PER_SCHEDULE)
    as_call = functools.partial(_call_of, pending)
    for number, level in enumerate(levels_of(work, order, dropped, as_call) if work else ()):
        conflict = order.causes.get(number)
        reason = conflict_text(conflict, work) if conflict else None if number else cause
        _plan_level(schedule, level, device, gpu, reason)
    return schedule


def _plan_level(
    schedule: Schedule, level: Sequence[Work], device: int, gpu: Gpu, cause: str | None
) -> None:
    calls = [piece for piece in level if isinstance(piece, Call)]
    for group in partition(tuple({call.body: None for call in calls}), gpu):
        apart = group.apart
        for part in _parts([call for call in calls if call.body in group.bodies]):
            batch = Batch(group, part, device)
            pairs = [
                (batch.position(row, at), slot)
                for row, call in enumerate(part)
                for at, slot in enumerate(call.slots)
                if slot is not None
            ]
            places = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
            schedule.actions.append(functools.partial(_launch, batch, *places))
            schedule.made.append(made_of(part, [cause, apart and f"stands apart: {apart}"]))
            schedule.batches.append((batch, part))
            cause, apart = None, f"a launch has at most {_MAX_PROGRAMS_TOGETHER} programs"
    for piece in level:
        if isinstance(piece, Solitary):
            schedule.actions.append(piece.run)
            schedule.made.append(made_of([piece], [f"is not fused: {piece.reason}"]))


def _launch(batch: Batch, positions: np.ndarray, slots: np.ndarray, pending: Pending) -> None:
    table = batch.new_table()
    table.words[positions] = np.frombuffer(pending.words, np.int64)[slots]
    pairs = zip(positions.tolist(), slots.tolist(), strict=True) if pending.views else ()
    batch.launch(
        table, ((at, pending.views[slot]()) for at, slot in pairs if slot in pending.views)
    )


def _call_of(pending: Pending, chain: Chain, first: Step) -> Call:
    """A scalar operand is its slot."""
    count = first.out.elements
    slots = [value.slot if isinstance(value, Memory | Cell) else value for value in chain.operands]
    words = [count, *(pending.words[slot] for slot in slots)]
    hints = sum((word % 16 == 0) << at for at, word in enumerate(words)) & chain.body.hintable
    grid = -(-count // chain.block), 1, 1
    return Call(chain.name, first.caller, (), chain.body, hints, grid, words, [None, *slots])


def _parts(calls: list[Call]) -> Iterator[list[Call]]:
    start = programs = 0
    for index, call in enumerate(calls):
        if programs + math.prod(call.grid) > _MAX_PROGRAMS_TOGETHER:
            yield calls[start:index]
            start, programs = index, 0
        programs += math.prod(call.grid)
    yield calls[start:]
