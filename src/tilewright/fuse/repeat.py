"""Makes the launches of a `foreach` again, with new addresses and scalars, a column at a time.

Taking an item apart costs the host some microseconds. This costs a tenth of one for each tensor,
and applies whenever the items would be given the same forms, grids and spans as before.
"""

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from tilewright.capture import tables
from tilewright.capture.arguments import pointer_to
from tilewright.capture.deferral import Grid, full_grid
from tilewright.capture.launch import Pointer
from tilewright.capture.specialization import state_of
from tilewright.fuse.batch import Batch
from tilewright.fuse.order import contested
from tilewright.fuse.window import Window
from tilewright.fuse.work import Call, extent_bytes

Columns = Mapping[str, Any]  # a list of each item's value, or the value that they share

_INT32 = np.iinfo(np.int32)


def items_of(grids: Any, columns: Columns, count: int) -> Iterator[tuple[Any, ...]]:
    """Each item's grid, and then its arguments."""
    listed, *lists = (c if isinstance(c, list) else [c] * count for c in (grids, *columns.values()))
    shaped = (
        grid if callable(grid) or isinstance(grid, tuple | list) else (grid,) for grid in listed
    )
    return zip(shaped, *lists, strict=True)


def _listed(column: Any) -> list[Any]:
    return column if isinstance(column, list) else [column]


class _Constants:
    """A column that must stay as it is."""

    def __init__(self, values: list[Any]) -> None:
        self._values, self._types = list(values), list(map(type, values))

    def update(self, values: list[Any]) -> bool:
        return list(map(type, values)) == self._types and values == self._values


class _Floats:
    def __init__(self, values: list[Any]) -> None:
        self.update(values)

    def update(self, values: list[Any]) -> bool:
        if set(map(type, values)) != {float}:
            return False
        with np.errstate(over="ignore"):
            self.words = np.array(values, np.float32).view(np.int32)
        return True


class _Integers:
    """They may change as far as Triton would not compile anew."""

    def __init__(self, values: list[Any]) -> None:
        self._values, self.words = list(values), np.array(values, np.int64)

    def update(self, values: list[Any]) -> bool:
        if set(map(type, values)) != {int}:
            return False
        if values != self._values:
            if not _fit_int32(values):
                return False
            old, new = self.words, np.array(values, np.int64)
            if ((old == 1) != (new == 1)).any() or ((old % 16 == 0) != (new % 16 == 0)).any():
                return False
            self._values, self.words = list(values), new
        return True


def _fit_int32(values: list[int]) -> bool:
    return _INT32.min <= min(values) and max(values) <= _INT32.max


class _Tensors:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._like = tables.Lookalikes(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self.words = np.array(self._addresses, np.int64)
        self._aligned = self.words % 16 == 0
        self.extents = np.array(list(map(extent_bytes, tensors)), np.int64)

    def update(self, tensors: list[Any]) -> bool:
        if not self._like.match(tensors):
            return False
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            words = np.array(addresses, np.int64)
            if ((words % 16 == 0) != self._aligned).any():
                return False
            self._addresses, self.words = addresses, words
        return True


def _column(values: list[Any], parameter: Any) -> Any:
    """What follows a column from call to call. None if nothing can."""
    types = set(map(type, values))
    if all(issubclass(each, Tensor) for each in types):
        return _Tensors(values) if all(tensor.is_cuda for tensor in values) else None
    if parameter is not None and not parameter.is_constexpr and not parameter.annotation:
        if types == {float}:
            return _Floats(values)
        if types == {int} and _fit_int32(values):
            return _Integers(values)
    plain = (int, float, str, type(None), triton.language.dtype, triton.JITFunction)
    return _Constants(values) if all(issubclass(each, plain) for each in types) else None


@dataclass(frozen=True)
class _Place:
    """Where a column's words stand in the table of one batch."""

    name: str
    positions: np.ndarray
    items: np.ndarray  # the item of each position
    writes: np.ndarray  # whether the kernel writes through it


def _places(batch: Batch, calls: Sequence[Call]) -> list[_Place]:
    found: dict[str, list[tuple[int, int | None, bool]]] = defaultdict(list)
    for row, call in enumerate(calls):
        for at, parameter in enumerate(call.parameters):
            writes = at in call.body.effects.writes
            found[parameter.name].append((batch.position(row, at), call.item, writes))
    return [_Place(name, *np.array(triples).T.copy()) for name, triples in found.items()]


def _of_items(words: np.ndarray, items: np.ndarray) -> np.ndarray:
    """A shared column has one word, which stands for each item's."""
    return words.take(items, mode="clip")


class Repeat:
    def __init__(
        self,
        kernel: Any,
        followers: Columns,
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
            (
                batch,
                [
                    place
                    for place in _places(batch, calls)
                    if place.name in followers and not isinstance(followers[place.name], _Constants)
                ],
            )
            for batch, calls in window.batches or ()
        ]
        self._spans = [
            (followers[place.name], place)
            for _, places in self._batches
            for place in places
            if isinstance(followers[place.name], _Tensors)
        ]
        self._extents = self._each_span(
            lambda column, place: _of_items(column.extents, place.items)
        )
        self._owners = self._each_span(lambda _, place: place.items)
        self._writes = self._each_span(lambda _, place: place.writes > 0)
        self._cleared: list[np.ndarray] | None = None  # the latest addresses with no conflict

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
        if not self.independent():
            return False
        for batch, places in self._batches:
            for place in places:
                batch.rows[place.positions] = _of_items(
                    self._followers[place.name].words, place.items
                )
            batch.launch(self._views(places, columns))
        return True

    def _current_state(self) -> object:
        return tables.compilation_key(torch.cuda.current_device()), state_of(self._kernel)

    def _evaluated(self, grids: Any, columns: Columns) -> list[Grid]:
        return [
            full_grid(
                grid(self._defaults | dict(zip(columns, row, strict=True)))
                if callable(grid)
                else grid
            )
            for grid, *row in items_of(grids, columns, self._count)
        ]

    def _each_span(self, values: Callable[[_Tensors, _Place], np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *(values(*span) for span in self._spans)])

    def independent(self) -> bool:
        addresses = [column.words for column, _ in self._spans]
        if self._cleared is None or not all(map(operator.is_, addresses, self._cleared)):
            begins = self._each_span(lambda column, place: _of_items(column.words, place.items))
            if len(contested(begins, begins + self._extents, self._writes, self._owners)):
                return False
            self._cleared = addresses
        return True

    def _views(self, places: Sequence[_Place], columns: Columns) -> Iterator[tuple[int, Pointer]]:
        for place in places:
            column = columns[place.name]
            if isinstance(self._followers[place.name], _Tensors):
                for position, item in zip(
                    place.positions.tolist(), place.items.tolist(), strict=True
                ):
                    tensor = column[item] if isinstance(column, list) else column
                    yield position, pointer_to(f"{place.name}[{item}]", tensor)


def repeat_of(
    kernel: Any, grids: Any, columns: Columns, count: int, window: Window
) -> Repeat | None:
    """None unless the window's launches are all fused ones, of a kernel that nothing wraps."""
    if type(kernel) is not triton.JITFunction or not 0 < window.fusion.launches == len(
        window.batches or ()
    ):
        return None
    declared = {parameter.name: parameter for parameter in kernel.params}
    followers = {
        name: _column(_listed(value), declared.get(name)) for name, value in columns.items()
    }
    if None in followers.values():
        return None
    repeat = Repeat(kernel, followers, grids, columns, count, window)
    return repeat if repeat.independent() else None
