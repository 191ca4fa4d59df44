"""Launches a kernel that is already compiled, at the least cost to the host."""

import copy
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from triton.backends.nvidia import driver

from tilewright.capture.streams import raw_stream

_MAX_REMEMBERED = 256
_RUNTIME = triton.knobs.runtime

Tensors = Sequence[torch.Tensor | None]


class Relauncher:
    """`compiled[grid](*arrange(tensors))`, for tensors that differ only in their addresses.

    Triton takes longer to prepare a call of its C launcher than that takes to launch. Addresses
    recur, so the prepared calls are kept, and made again while nothing observes launches.
    """

    def __init__(
        self, compiled: Any, grid: tuple[int, int, int], arrange: Callable[[Tensors], Sequence[Any]]
    ) -> None:
        self._compiled, self._grid, self._arrange = compiled, grid, arrange
        self._calls: dict[Hashable, tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def __call__(self, device: int, tensors: Tensors) -> None:
        """`device` must be the current one."""
        compiled = self._compiled
        if has_hooks():
            return compiled[self._grid](*self._arrange(tensors))
        run, stream = compiled.run, raw_stream(device)
        key = stream, *[tensor.data_ptr() for tensor in tensors if tensor is not None]
        if not _is_plain(run):
            return run(*self._arguments(stream, tensors))
        if (call := self._calls.get(key)) is None:
            if len(self._calls) >= _MAX_REMEMBERED:
                self._calls.clear()
            call = self._calls[key] = _native_call(compiled, self._arguments(stream, tensors))
        return call[0](*call[1])

    def _arguments(self, stream: int, tensors: Tensors) -> tuple[Any, ...]:
        handles = self._compiled.function, self._compiled.packed_metadata
        return *self._grid, stream, *handles, None, None, None, *self._arrange(tensors)


def has_hooks() -> bool:
    """Each is a chain of calls, unless a profiler has put a function in its place."""
    enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _is_plain(run: Any) -> bool:
    """Whether it is Triton's own launcher, unwrapped, and allocates nothing."""
    return (
        type(run) is driver.CudaLauncher
        and getattr(driver.CudaLauncher.__call__, "__globals__", None) is driver.__dict__
        and not (run.global_scratch_size or run.profile_scratch_size)
        and not getattr(run, "gsan_enabled", False)
    )


def _native_call(compiled: Any, arguments: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """The C function that the launcher would call, and its arguments. They hold no tensor."""
    spy, passed = copy.copy(compiled.run), list[Any]()
    function = spy.launch

    def note(*given: Any) -> None:
        passed.extend(given)

    if closure := getattr(function, "__closure__", None):  # a wrapper that encodes descriptors
        cells = dict(zip(function.__code__.co_freevars, closure, strict=True))
        wrapper, function = function, cells["launcher"].cell_contents
        cells["launcher"] = types.CellType(note)
        spy.launch = types.FunctionType(
            wrapper.__code__, wrapper.__globals__, closure=tuple(cells.values())
        )
    else:
        spy.launch = note
    spy(*arguments)
    return function, _with_addresses(passed)


def _with_addresses(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple([_with_addresses(each) for each in value])
    return value.data_ptr() if isinstance(value, torch.Tensor) else value
