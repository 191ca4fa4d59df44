"""Sorts work into levels, such that the pieces of one level may run in any order, or at once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MAX_CHAIN = 64  # pointwise ops in one body


class Span(NamedTuple):
    """The bytes from a tensor's first element to its last."""

    begin: int
    end: int
    writes: bool
    name: str
    # Set for a pointwise op. Equal values mean that each lane of two ops has the same element.
    lanes: Hashable = None
    raises_flag: bool = False  # such writes have the same effect in any order


class Conflict(NamedTuple):
    earlier: int
    earlier_span: Span
    later: int
    later_span: Span


@dataclass
class Order:
    levels: list[int]
    chains: list[int]  # pieces with the same number must run as one body, in their own order
    awaited: set[int] = field(default_factory=set)  # those that a later level depends on
    causes: dict[int, Conflict] = field(default_factory=dict)  # one for each level but the first


def contested(
    begins: np.ndarray, ends: np.ndarray, writes: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """The indices of spans in each overlapping cluster that has a writer and several owners."""
    if len(begins) < 2:
        return np.zeros(0, np.int64)
    order = np.argsort(begins, kind="stable")
    apart = begins[order[1:]] >= np.maximum.accumulate(ends[order[:-1]])
    if apart.all():
        return order[:0]
    starts = np.flatnonzero(np.concatenate([[True], apart]))
    owners = owners[order]
    shared = np.minimum.reduceat(owners, starts) < np.maximum.reduceat(owners, starts)
    shared &= np.logical_or.reduceat(writes[order], starts)
    return np.sort(order[np.repeat(shared, np.diff(starts, append=len(order)))])


def order_of(pieces: Sequence[Sequence[Span]]) -> Order:
    """Puts each piece as early as those before it allow, unless it can join a later chain."""
    order = Order([0] * len(pieces), list(range(len(pieces))))
    levels, sizes = order.levels, [1] * len(pieces)

    def chain_of(piece: int) -> int:
        while order.chains[piece] != piece:
            piece = order.chains[piece]
        return piece

    everything: list[Conflict] = []
    for later, conflicts in _conflicts(pieces):
        everything += conflicts
        cause = max(conflicts, key=lambda c: levels[c.earlier] + (not _lane_for_lane(c)))
        level = levels[cause.earlier] + (not _lane_for_lane(cause))
        joined = {chain_of(c.earlier) for c in conflicts if levels[c.earlier] == level}
        if sum(sizes[chain] for chain in joined) >= MAX_CHAIN:
            level, joined = level + 1, set()
        levels[later] = level
        for chain in joined:
            order.chains[chain] = later
            sizes[later] += sizes[chain]
        if levels[cause.earlier] < level:
            order.causes.setdefault(level, cause)
    order.chains = list(map(chain_of, range(len(pieces))))
    _sink(order, sizes, [c for c in everything if levels[c.earlier] < levels[c.later]])
    order.awaited = {c.earlier for c in everything if levels[c.earlier] < levels[c.later]}
    return order


def _sink(order: Order, sizes: list[int], crossing: Sequence[Conflict]) -> None:
    """Joins a chain to the one that next needs it, which saves a pass over their elements."""
    levels, chains = order.levels, order.chains
    followers: dict[int, list[Conflict]] = defaultdict(list)
    for conflict in crossing:
        followers[chains[conflict.earlier]].append(conflict)
    moved: dict[int, int] = {}  # those of later levels first, so none moves twice

    def chain_of(piece: int) -> int:
        return moved.get(chains[piece], chains[piece])

    for chain in sorted(followers, key=levels.__getitem__, reverse=True):
        target = min((chain_of(c.later) for c in followers[chain]), key=levels.__getitem__)
        soonest = (c for c in followers[chain] if levels[chain_of(c.later)] == levels[target])
        fits = all(_lane_for_lane(c) and chain_of(c.later) == target for c in soonest)
        if fits and sizes[chain] + sizes[target] <= MAX_CHAIN:
            moved[chain] = target
            sizes[target] += sizes[chain]
    if moved:
        chains[:] = map(chain_of, range(len(chains)))
        levels[:] = [levels[chain] for chain in chains]


def _lane_for_lane(conflict: Conflict) -> bool:
    earlier, later = conflict.earlier_span, conflict.later_span
    return later.lanes is not None and later.lanes == earlier.lanes


def _conflicts(pieces: Sequence[Sequence[Span]]) -> Iterator[tuple[int, list[Conflict]]]:
    """Each piece that has any, with the latest writers and readers of its bytes."""
    flat = [(owner, span) for owner, spans in enumerate(pieces) for span in spans]
    if not flat:
        return
    owners, spans = zip(*flat, strict=True)
    begins, ends, writes, *_ = zip(*spans, strict=True)
    by_piece: dict[int, list[Span]] = {}
    for index in contested(*map(np.array, (begins, ends, writes, owners))).tolist():
        by_piece.setdefault(owners[index], []).append(spans[index])

    # Memory is cut wherever a span begins or ends, so a segment is touched whole or not at all.
    cuts = sorted({edge for own in by_piece.values() for span in own for edge in span[:2]})
    segment_at = {edge: index for index, edge in enumerate(cuts)}
    writers: list[list[tuple[int, Span]]] = [[] for _ in cuts]
    readers: list[list[tuple[int, Span]]] = [[] for _ in cuts]
    raisers: list[list[tuple[int, Span]]] = [[] for _ in cuts]
    for piece, own in by_piece.items():
        touched = [(s, at) for s in own for at in range(segment_at[s.begin], segment_at[s.end])]
        conflicts = [
            Conflict(*earlier, piece, span)
            for span, at in touched
            for earlier in writers[at]
            + (readers[at] if span.writes else [])
            + ([] if span.raises_flag else raisers[at])
        ]
        for span, at in touched:
            if span.writes and not span.raises_flag:
                writers[at], readers[at], raisers[at] = [(piece, span)], [], []
        for span, at in touched:
            if span.raises_flag or not span.writes:
                (raisers if span.raises_flag else readers)[at].append((piece, span))
        if conflicts:
            yield piece, conflicts
