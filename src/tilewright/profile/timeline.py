"""When each kernel ran, and the stretches of each stream that belong to a scope."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.profile.rows import Row


@dataclass(frozen=True)
class Source:
    """What some events have in common."""

    row: Row  # their total
    events: int  # with no GPU, one may stand for several launches
    device: int
    replayed: tuple[str, ...] = ()  # the scopes that a graph adds to those of its replay


@dataclass(frozen=True)
class Event:
    source: Source
    stream: int
    start_ns: float
    end_ns: float
    # The scopes around it, outermost first. Two entries into one scope have different numbers.
    scopes: tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class Timeline:
    sources: Sequence[Source | None]  # None for work that is not shown
    raw: Any  # the probe's events
    visits: Sequence[int]  # for each, the visit around it and then its scope
    paths: Any  # the path of each scope
    predicted: bool

    def events(self) -> Iterator[Event]:
        """In order of their starts, from time 0. Predicted kernels follow one another."""
        raw = self.raw if self.predicted else self.raw[self.raw["start_ns"].argsort(kind="stable")]
        origin, clock = int(raw["start_ns"][0]) if len(raw) else 0, 0.0
        chains: dict[int, tuple[tuple[int, str], ...]] = {0: ()}
        for total, visit, stream, start_ns, end_ns, *_ in raw.tolist():
            if (source := self.sources[total]) is None:
                continue
            start, end = start_ns - origin, end_ns - origin
            if self.predicted:
                start, end = clock, clock + (source.row.roofline_ns or 0) / source.events
                clock = end
            scopes = (*self._chain(visit, chains), *((visit, name) for name in source.replayed))
            yield Event(source, stream, start, end, scopes)

    def _chain(
        self, visit: int, chains: dict[int, tuple[tuple[int, str], ...]]
    ) -> tuple[tuple[int, str], ...]:
        if visit not in chains:
            known = 2 * visit < len(self.visits) and self.visits[2 * visit] < visit
            outer = self._chain(self.visits[2 * visit], chains) if known else ()
            path = self.paths[self.visits[2 * visit + 1]] if known else ()
            chains[visit] = (*outer, *((visit, name) for name in path[len(outer) :]))
        return chains[visit]
