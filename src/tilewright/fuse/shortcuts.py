"""Lets native code record a launch that is like an earlier one, with no Python of Triton's."""

import contextvars
import ctypes
import threading
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from tilewright.capture import deferral
from tilewright.compat.fast.arguments import Journal, Numbers, Shortcut, key_of_call
from tilewright.compat.triton.specialization import likeness_of
from tilewright.fuse import calls
from tilewright.fuse.body import Binding
from tilewright.fuse.pending import Pending
from tilewright.fuse.work import MAX_PROGRAMS
from tilewright.launch import Launch

_MAX_KEYS, _MAX_PER_KEY = 4096, 32

_shortcuts: dict[Hashable, dict[bytes, tuple[Shortcut, ...]]] = defaultdict(dict)


def journal_of(pending: Pending, compilation_key: tuple[int, object], enough_bytes: int) -> Journal:
    own = threading.get_ident(), ctypes.pointer(deferral.in_queue())
    numbers = Numbers(compilation_key[0], MAX_PROGRAMS, 0, enough_bytes, *own)
    context = [contextvars.copy_context()]
    rows = pending.entries, pending.marks, pending.words, pending.extents, pending.writes
    return Journal(_shortcuts[compilation_key], *rows, pending.storages, numbers, context)


def remember(journal: Journal, call: deferral.Call, launch: Launch[Any], binding: Binding) -> None:
    """`call` has just made the `launch`, which was deferred."""
    function, caller, debug, args, kwargs = call
    if binding.obstacle or not binding.format or not (key := key_of_call(*call)):
        return
    like = likeness_of(function, args, kwargs, tuple(launch.args), launch.device)
    if like is None or len(like.names) > 255:
        return
    format_ = bytearray(binding.format)
    format_[::2] = (like.names.index(function.arg_names[at]) for at in format_[::2])
    shortcut = Shortcut(
        **like._asdict(),
        format=bytes(format_),
        writes=binding.writes,
        program_bytes=binding.body.effects.tile_bytes,
        entry=calls.entry_of(binding, caller, None),
        held=(function, caller, debug, *kwargs, *map(type, (*args, *kwargs.values()))),
    )
    known = journal.shortcuts
    if len(known) >= _MAX_KEYS:
        known.clear()
    known[key] = shortcut, *known.get(key, ())[: _MAX_PER_KEY - 1]


def add_views(pending: Pending, shortcut: Shortcut, call: deferral.Call, item: int | None) -> None:
    function, *_, args, kwargs = call
    named = dict(zip(shortcut.names, (*args, *kwargs.values(), *shortcut.defaults), strict=True))
    calls.add_views(pending, [named[name] for name in function.arg_names], item)
