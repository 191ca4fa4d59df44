"""The engine's ledger of device memory, which the virtual GPU keeps informed."""

import atexit
import enum
import functools
from collections.abc import Callable, Iterable

from tilewright.cpu.library import MarkedRead, WatchedUse, engine


class Access(enum.IntEnum):
    """How torch is about to use a storage."""

    READ = 0
    UPDATE = 1
    OVERWRITE = 2


class MarkKind(enum.IntEnum):
    """How an element came to hold an unwritten value."""

    UNWRITTEN = 1  # the origin is a store that wrote other parts of the allocation
    COPIED = 2  # the origin is the first load of the unwritten memory
    COMPUTED = 3  # likewise, and arithmetic has been done since


# Each is called with torch's op, the kind and origin of a mark, and how many elements bear it.
marked_read_listeners: list[Callable[[str, MarkKind, int, int], None]] = []
# Each is called with the address of a watched allocation, before torch uses it.
watched_use_listeners: list[Callable[[int, Access], None]] = []


@MarkedRead
def _marked_read(op: bytes, mark: int, elements: int) -> None:
    for listener in marked_read_listeners[-1:]:
        listener(op.decode(), MarkKind(mark & 3), mark >> 2, elements)


@WatchedUse
def _watched_use(address: int, access: int) -> None:
    for listener in watched_use_listeners:
        listener(address, Access(access))


@functools.cache
def observer_address() -> int:
    """The address of the `tw_observer` that keeps the ledger."""
    library = engine()
    library.tw_on_marked_read(_marked_read)
    library.tw_on_watched_use(_watched_use)
    # Torch may still run ops when Python can no longer be called.
    atexit.register(library.tw_on_marked_read, MarkedRead())
    atexit.register(library.tw_on_watched_use, WatchedUse())
    return int(library.tw_memory_observer())


def watch(address: int, accesses: Iterable[Access]) -> bool:
    """Has these accesses to an allocation announced. False if the ledger does not know it."""
    return bool(engine().tw_watch(address, sum(1 << access for access in set(accesses))))
