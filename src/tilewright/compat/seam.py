"""The one way in which tilewright changes Triton and torch. `hooks` lists what it changes.

A hook is patched once, when its first handler arrives, and is restored when its last one leaves.
Handlers run in the order of their ranks, so it does not matter in which order, or on which
threads, the tools start and stop. A handler gets the calls of every thread: one that serves only
its own passes the others on.
"""

import contextlib
import enum
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

from tilewright.support.patching import once_imported, redirected, replaced

# It is given a function that makes the call without it, and then the call's arguments.
Handler = Callable[..., Any]

_lock = threading.RLock()
_RANK = operator.itemgetter(0)


class Rank(enum.IntEnum):
    """A call reaches these in order."""

    RECORD = enum.auto()  # export
    DEFER = enum.auto()  # fuse
    OBSERVE = enum.auto()  # profile
    EXECUTE = enum.auto()  # check and trace, which take the GPU's place


class Attribute:
    """`name` of a class, an object or a module. A string, "module:object", waits for its import."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def set_to(self, value: object) -> contextlib.AbstractContextManager[None]:
        """Of the blocks that are open, the latest decides."""
        return self._once_there(lambda owner: replaced(owner, self._name, value))

    def _once_there(self, patch: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
        if not isinstance(self._owner, str):
            return patch(self._owner)
        module, _, path = self._owner.partition(":")
        return once_imported(module, lambda found: patch(getattr(found, path) if path else found))


class Hook(Attribute):
    """A function, a method or a property.

    With `everywhere`, a function is also caught where `from ... import` has copied its name.
    An `optional` one is missing from some supported release, and is then left out.
    """

    def __init__(
        self, owner: object, name: str, *, everywhere: bool = False, optional: bool = False
    ) -> None:
        super().__init__(owner, name)
        self._everywhere, self._optional = everywhere, optional
        self.handlers: list[tuple[Rank, Handler]] = []  # once for each open block
        self._patch: contextlib.AbstractContextManager[None] | None = None
        self._chain: _Chain | None = None  # kept, since a fused function patches at each call

    def add(self, rank: Rank, handler: Handler) -> None:
        """A handler that is added several times runs once."""
        if self._patch is None:
            (patch := self._once_there(self._patched)).__enter__()
            self._patch = patch
        self.handlers.append((rank, handler))
        self._relink()

    def remove(self, rank: Rank, handler: Handler) -> None:
        self.handlers.remove((rank, handler))
        self._relink()
        if self._patch and not self.handlers:
            patch, self._patch = self._patch, None
            patch.__exit__(None, None, None)

    def outermost(self) -> tuple[object, Callable[[], int]]:
        """What stands in its place, and a quick function that counts its handlers."""
        return self._chain and self._chain.entry, self.handlers.__len__

    def _relink(self) -> None:
        if chain := self._chain:
            linked, handlers = chain.original, self.handlers
            if handlers[1:]:
                handlers = sorted(dict.fromkeys(handlers), key=_RANK, reverse=True)
            for _, handler in handlers:
                linked = functools.partial(handler, linked)
            chain.first = linked

    @contextlib.contextmanager
    def _patched(self, owner: Any) -> Iterator[None]:
        name, own = self._name, vars(owner).get(self._name)  # None if it is inherited
        if self._optional and not hasattr(owner, name):
            yield
            return
        found = getattr(owner, name)
        if self._chain is None or self._chain.found != found:
            self._chain = _Chain(found, _copy_of(found) if self._everywhere else found)
        self._relink()
        entry = self._chain.entry
        if self._everywhere:
            with redirected(found, entry):
                yield
            return
        setattr(owner, name, entry)
        try:
            yield
        finally:
            # If another library has wrapped it in turn, both stay. Ours then only passes calls on.
            if vars(owner).get(name) is entry:
                delattr(owner, name) if own is None else setattr(owner, name, own)


class _Chain:
    """`entry` takes the place of what was `found`, and calls `first`."""

    def __init__(self, found: Any, original: Any) -> None:
        is_property = isinstance(found, property)
        self.found = found
        self.first = self.original = found.fget if is_property else original

        @functools.wraps(self.original, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return self.first(*args, **kwargs)

        self.entry: Any = property(call) if is_property else call


def _copy_of(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextlib.contextmanager
def handling(rank: Rank, handlers: Mapping[Hook, Handler]) -> Iterator[None]:
    added = []
    try:
        with _lock:
            for hook, handler in handlers.items():
                hook.add(rank, handler)
                added.append((hook, handler))
        yield
    finally:
        with _lock:
            for hook, handler in added:
                hook.remove(rank, handler)


@contextlib.contextmanager
def setting(values: Mapping[Attribute, object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for attribute, value in values.items():
            stack.enter_context(attribute.set_to(value))
        yield


def instead(function: Callable[..., Any]) -> Handler:
    """A handler that never passes a call on."""
    return lambda inner, /, *args, **kwargs: function(*args, **kwargs)
