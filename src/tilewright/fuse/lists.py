"""`tilewright.foreach`."""

import collections
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton import KernelInterface
from triton.language import constexpr

from tilewright import symbolic
from tilewright.capture import deferral
from tilewright.compat.callers import caller
from tilewright.compat.torch.dynamo import never_traced
from tilewright.fuse.explain import Fusion
from tilewright.fuse.repeat import Columns, Repeat, items_of, repeat_of
from tilewright.fuse.same_layout import require_declared_layouts
from tilewright.fuse.window import Window
from tilewright.support.errors import UsageError

_REPEATS_PER_KEY, _KEYS = 8, 256
_AS_GIVEN = frozenset({list, int, float, bool})
_SHARED = tuple, str, Tensor, constexpr


class _Thread(threading.local):
    def __init__(self) -> None:
        self.repeats: dict[Hashable, collections.deque[Repeat]] = {}
        self.latest: dict[Hashable, Repeat] = {}  # by the kernel and how its arguments are passed


_thread = _Thread()


@never_traced
def foreach(kernel: Any, /, grids: Any, *args: Any, **kwargs: Any) -> Fusion:
    """`kernel[grid](*args, **kwargs)` for each item, as one launch where they are independent.

    A list, or any other collection but a tuple, holds one value for each item. The rest is shared.
    A grid is a tuple, a number, or a function of the item's arguments. See docs/fuse.md.
    """
    grids = _column(grids)
    call = id(kernel), len(grids) if type(grids) is list else None, len(args), *kwargs
    enclosing, is_exported = deferral.current_queue(), symbolic.active()
    latest = None if enclosing or is_exported else _thread.latest.get(call)
    if latest and latest.launch(grids, (*args, *kwargs.values())):
        return latest.fusion
    if not isinstance(kernel, KernelInterface):
        raise UsageError(f"{caller()}: `foreach` takes a Triton kernel, not {kernel!r}")
    if len(args) > len(kernel.arg_names):
        raise UsageError(
            f"{caller()}: the kernel has {len(kernel.arg_names)} parameters, "
            f"but {len(args)} arguments were given"
        )
    named = dict(zip(kernel.arg_names, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise UsageError(f"{caller()}: `{min(twice)}` is given both by position and by name")
    columns = {name: _column(value) for name, value in (named | kwargs).items()}
    count = _count({"grids": grids, **columns})
    if is_exported:
        from tilewright.fuse.exported import rewrite  # which is slow to import

        return rewrite.fused(lambda: _launch_each(kernel, grids, len(args), columns, count))[1]
    key = id(kernel), count, *columns
    for repeat in _thread.repeats.get(key, ()) if enclosing is None else ():
        if repeat.launch(grids, tuple(columns.values())):
            _thread.latest[call] = repeat
            return repeat.fusion

    with torch.cuda.device(_device(columns)):
        if isinstance(enclosing, Window):
            _launch_each(kernel, grids, len(args), columns, count)
            return Fusion()
        window = Window()
        with deferral.deferring(window, interposed=False):
            try:
                _launch_each(kernel, grids, len(args), columns, count)
            except BaseException:
                window.discard()
                raise
        if made := repeat_of(kernel, grids, columns, count, window):
            if len(_thread.repeats) >= _KEYS:
                _thread.repeats.clear()
                _thread.latest.clear()
            recent = collections.deque[Repeat](maxlen=_REPEATS_PER_KEY)
            _thread.repeats.setdefault(key, recent).appendleft(made)
            _thread.latest[call] = made
    return window.fusion


def _column(value: Any) -> Any:
    if type(value) in _AS_GIVEN:
        return value
    if isinstance(value, Iterable) and not isinstance(value, _SHARED):
        return list(value)
    return deferral.as_scalar(value)


def _launch_each(kernel: Any, grids: Any, positional: int, columns: Columns, count: int) -> None:
    require_declared_layouts(kernel, columns, count)
    window: Any = deferral.current_queue() or SimpleNamespace()
    names = list(columns)[positional:]
    deferral.close_journal()  # which knows of no items
    for item, (grid, *values) in enumerate(items_of(grids, columns, count)):
        window.item = item
        try:
            kernel[grid](*values[:positional], **dict(zip(names, values[positional:], strict=True)))
        except Exception as error:
            error.add_note(f"in item {item} of `foreach`")
            for name, value in columns.items():
                if isinstance(value, tuple) and len(value) == count:
                    error.add_note(
                        f"`{name}` is a tuple, which all items share: pass a list instead"
                    )
            raise
        finally:
            window.item = None


def _count(columns: Mapping[str, Any]) -> int:
    lengths = {name: len(value) for name, value in columns.items() if isinstance(value, list)}
    if not lengths:
        raise UsageError(
            f"{caller()}: `foreach` needs a list among its grids and its arguments. "
            "A tuple is shared by all items"
        )
    short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    if lengths[short] != lengths[long]:
        raise UsageError(
            f"{caller()}: `{short}` has no item {lengths[short]}: its length is {lengths[short]}, "
            f"and that of `{long}` is {lengths[long]}"
        )
    return lengths[short]


def _device(columns: Columns) -> int:
    """The GPU that all the tensors are on, or -1 if there are none."""
    first: tuple[str, torch.device] | None = None
    for name, column in columns.items():
        listed = isinstance(column, list)
        for item, value in enumerate(column if listed else [column]):
            for tensor in _tensors(value):
                if tensor.is_cpu and (not tensor.dim() or tensor.is_pinned()):
                    continue
                if first and tensor.device == first[1]:
                    continue
                where = f"item {item} of `{name}`" if listed else f"`{name}`"
                if first or not tensor.is_cuda:
                    other = f"{first[0]} is on {first[1]}" if first else "must be on a GPU"
                    raise UsageError(f"{caller()}: {where} is on {tensor.device}, but {other}")
                first = where, tensor.device
    return first[1].index if first else -1


def _tensors(value: Any) -> Sequence[Tensor]:
    if isinstance(value, tuple):
        return [tensor for member in value for tensor in _tensors(member)]
    return [value] if isinstance(value, Tensor) else []
