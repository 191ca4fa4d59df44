"""Deferred work, as a row of 64-bit words. It is taken apart only when that is needed."""

import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tilewright.capture import tables
from tilewright.compat.fast.layouts import meets_span
from tilewright.fuse.work import Work
from tilewright.launch import Pointer

MARKS = 4  # of an entry: a launch's grid, and its item of a `foreach` or -1


class Entry(Protocol):
    """A launch or a torch op, but for its marks and slots. Like entries are one object."""

    @property
    def slots(self) -> int: ...

    def work(self, pending: "Pending", number: int, first_slot: int) -> Iterator[Work]: ...


class Pending:
    """Each argument has a slot, which is an index into `words`, `extents` and `writes`."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.marks = array("q")
        self.words = array("q")  # as a table holds them
        self.extents = array("q")  # the bytes that are touched at an address; 0 for anything else
        self.writes = array("B")
        self.runs: dict[int, Callable[[], object]] = {}  # of the entries that are launched alone
        self.views: dict[int, Callable[[], Pointer]] = {}  # only if launches are inspected
        self.by_address: dict[int, Any] = {}  # storages, which keep the memory from being reused
        self._kept: set[bytes] = set()  # the lists of addresses that are in it
        self.storages: list[object] = []  # likewise, of tensors that are needed in any case
        self.temporaries: list[int] = []  # the addresses of results that are yet to be computed
        self.allocated_bytes = 0

    def add_op(self, entry: Entry) -> None:
        """Its slots must follow."""
        self.entries.append(entry)
        self.marks.frombytes(bytes(8 * MARKS))

    def add_slots(self, words: bytes, extents: bytes, *, writes: bool = False) -> None:
        self.words.frombytes(words)
        self.extents.frombytes(extents)
        self.writes.frombytes(bytes([writes]) * (len(words) // 8))

    def add_tensors(
        self,
        name: str,
        tensors: Sequence[Tensor],
        addresses: bytes,
        extents: bytes,
        *,
        writes: bool,
    ) -> None:
        """They are dense. One alone may stand in several slots."""
        is_inspected = tables.launches_are_inspected()
        if addresses not in self._kept:
            self._kept.add(addresses)
            storages = map(Tensor.untyped_storage, tensors)
            if self.temporaries or is_inspected:
                self.by_address.update(zip(array("q", addresses), storages, strict=True))
            else:  # which is quicker
                self.storages += storages
        shared = len(extents) // len(addresses)
        if is_inspected:
            for item, tensor in enumerate([*tensors] * shared):
                layout = f"{name}[{item}]", tensor.data_ptr(), tensor.dtype, tensor.numel()
                view = functools.partial(_flat_view, *layout, self.by_address)
                self.views[len(self.words) + item] = view
        self.add_slots(addresses * shared, extents, writes=writes)

    def conflicts_with(self, begin: int, end: int, *, writes: bool) -> bool:
        return meets_span(begin, end, self.words, self.extents, None if writes else self.writes)

    def work(self) -> Iterator[Work]:
        first_slot = 0
        for number, entry in enumerate(self.entries):
            yield from entry.work(self, number, first_slot)
            first_slot += entry.slots


def _flat_view(
    name: str, address: int, dtype: torch.dtype, count: int, storages: dict[int, Any]
) -> Pointer:
    layout = str(dtype).removeprefix("torch."), dtype.itemsize, (count,), (1,)
    storage = storages[address]
    return Pointer(name, address, *layout, storage.data_ptr(), storage.nbytes(), storage)
