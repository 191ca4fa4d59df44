"""Makes the launches of a `foreach` again, with new addresses and scalars, a column at a time.

Taking an item apart costs the host some microseconds. This costs far less, and applies whenever the
items would be given the same forms, grids and spans as before.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton

from tilewright.capture import tables
from tilewright.capture.arguments import pointer_to
from tilewright.capture.deferral import Grid, full_grid
from tilewright.capture.launch import Pointer
from tilewright.capture.specialization import state_of
from tilewright.capture.streams import current_device
from tilewright.fuse.batch import Batch
from tilewright.fuse.columns import Column, Floats, Integers, Tensors, column_of
from tilewright.fuse.order import contested
from tilewright.fuse.window import Window
from tilewright.fuse.work import Call

Columns = Mapping[str, Any]  # a list of each item's value, or the value that they share


def items_of(grids: Any, columns: Columns, count: int) -> Iterator[tuple[Any, ...]]:
    """Each item's grid, and then its arguments."""
    listed, *lists = (c if isinstance(c, list) else [c] * count for c in (grids, *columns.values()))
    shaped = (
        grid if callable(grid) or isinstance(grid, tuple | list) else (grid,) for grid in listed
    )
    return zip(shaped, *lists, strict=True)


def _listed(column: Any) -> list[Any]:
    return column if isinstance(column, list) else [column]


@dataclass
class _Place:
    """Where a column's words stand in the table of one batch."""

    name: str
    column: Floats | Integers | Tensors
    positions: np.ndarray
    items: np.ndarray  # the item of each position
    writes: np.ndarray  # whether the kernel writes through it
    filled_from: np.ndarray | None = None

    def of_items(self, values: np.ndarray) -> np.ndarray:
        """A shared column has one value, which stands for each item's."""
        return values.take(self.items, mode="clip")


def _places(batch: Batch, calls: Sequence[Call], columns: Mapping[str, Column]) -> list[_Place]:
    found: dict[str, list[tuple[int, int | None, bool]]] = defaultdict(list)
    for row, call in enumerate(calls):
        for at, parameter in enumerate(call.parameters):
            writes = at in call.body.effects.writes
            found[parameter.name].append((batch.position(row, at), call.item, writes))
    return [
        _Place(name, column, *np.array(triples).T.copy())
        for name, triples in found.items()
        if isinstance(column := columns.get(name), Floats | Integers | Tensors)
    ]


class _Independence:
    """Whether the items are independent at their columns' present addresses."""

    def __init__(self, places: Sequence[_Place]) -> None:
        tensors = [(p, p.column) for p in places if isinstance(p.column, Tensors)]
        self._places = [place for place, _ in tensors]
        self._extents = [place.of_items(column.extents) for place, column in tensors]
        self._is_written = [bool(place.writes.any()) for place in self._places]
        self._cleared: list[np.ndarray | None] = [None] * len(tensors)  # addresses with no conflict
        # Where the written spans began then, in order, and how far those before each reached.
        self._starts = self._reaches = np.zeros(0, np.int64)

    def holds(self) -> bool:
        for at, place in enumerate(self._places):
            if place.column.words is not self._cleared[at] and not self._only_reads_elsewhere(at):
                return self._holds_for_all()
        return True

    def _only_reads_elsewhere(self, at: int) -> bool:
        """The usual change, fresh gradients, needs no sorting."""
        place = self._places[at]
        if self._is_written[at] or self._cleared[at] is None:
            return False
        begins = place.of_items(place.column.words)
        earlier = self._starts.searchsorted(begins + self._extents[at])
        if (self._reaches[earlier] > begins).any():
            return False
        self._cleared[at] = place.column.words
        return True

    def _holds_for_all(self) -> bool:
        places = self._places
        begins = np.concatenate([place.of_items(place.column.words) for place in places])
        ends = begins + np.concatenate(self._extents)
        writes = np.concatenate([place.writes for place in places]) > 0
        if len(contested(begins, ends, writes, np.concatenate([p.items for p in places]))):
            return False
        self._cleared = [place.column.words for place in places]
        order = begins[writes].argsort()
        self._starts = begins[writes][order]
        self._reaches = np.maximum.accumulate(np.append(0, ends[writes][order]))
        return True


class Repeat:
    def __init__(
        self,
        kernel: Any,
        followers: Mapping[str, Column],
        grids: Any,
        columns: Columns,
        count: int,
        window: Window,
    ) -> None:
        self.fusion = window.fusion
        self._kernel, self._followers, self._count = kernel, followers, count
        self._state = self._current_state()
        self._lengths = [len(_listed(column)) for column in columns.values()]
        self._defaults = {p.name: p.default for p in kernel.params if p.has_default}
        self._grids = self._evaluated(grids, columns)
        fixed = all(type(grid) in (tuple, int) for grid in _listed(grids))
        self._given_grids = copy.copy(grids) if fixed else None
        self._batches = [
            (b, b.rows.copy(), _places(b, calls, followers)) for b, calls in window.batches
        ]
        self.independence = _Independence([p for *_, places in self._batches for p in places])

    def launch(self, grids: Any, columns: Columns) -> bool:
        """False, with nothing launched, if the items are not like those of before."""
        if tables.obstacle() or self._current_state() != self._state:
            return False
        for (name, follower), length in zip(self._followers.items(), self._lengths, strict=True):
            values = _listed(columns[name])
            if len(values) != length or not follower.update(values):
                return False
        same_grids = self._given_grids is not None and grids == self._given_grids
        if not (same_grids or self._evaluated(grids, columns) == self._grids):
            return False
        if not self.independence.holds():
            return False
        for batch, rows, places in self._batches:
            for place in places:
                if place.filled_from is not place.column.words:
                    place.filled_from = place.column.words
                    rows[place.positions] = place.of_items(place.column.words)
            batch.launch(rows, _views(places, columns))
        return True

    def _current_state(self) -> object:
        return tables.compilation_key(current_device()), state_of(self._kernel)

    def _evaluated(self, grids: Any, columns: Columns) -> list[Grid]:
        return [
            full_grid(
                grid(self._defaults | dict(zip(columns, row, strict=True)))
                if callable(grid)
                else grid
            )
            for grid, *row in items_of(grids, columns, self._count)
        ]


def _views(places: Sequence[_Place], columns: Columns) -> Iterator[tuple[int, Pointer]]:
    for place in places:
        if isinstance(place.column, Tensors):
            given = columns[place.name]
            for position, item in zip(place.positions.tolist(), place.items.tolist(), strict=True):
                tensor = given[item] if isinstance(given, list) else given
                yield position, pointer_to(f"{place.name}[{item}]", tensor)


def repeat_of(
    kernel: Any, grids: Any, columns: Columns, count: int, window: Window
) -> Repeat | None:
    """None unless the window's launches are all fused ones, of a kernel that nothing wraps."""
    are_all_fused = 0 < window.fusion.launches == len(window.batches)
    if type(kernel) is not triton.JITFunction or not are_all_fused:
        return None
    declared = {parameter.name: parameter for parameter in kernel.params}
    followers = {
        name: follower
        for name, value in columns.items()
        if (follower := column_of(_listed(value), declared.get(name)))
    }
    if len(followers) < len(columns):
        return None
    repeat = Repeat(kernel, followers, grids, columns, count, window)
    return repeat if repeat.independence.holds() else None
