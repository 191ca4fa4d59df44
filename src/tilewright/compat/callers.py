"""Finds the user's line under the frames of torch, Triton and tilewright."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType

import torch
from triton import KernelInterface

from tilewright.ir.location import Frame

_LIBRARIES = frozenset({"triton", "torch", "tilewright", "contextlib", "functools"})
_MOST_REMEMBERED = 1024
_frame = functools.lru_cache(maxsize=1024)(Frame)  # a frozen dataclass is slow to make
_library_modules: set[str] = set()  # those seen so far


def caller() -> Frame:
    """The innermost frame of the user's code, or the outermost frame if there is none."""
    frame = _users_frame(sys._getframe(1))
    return _frame(frame.f_code.co_filename, frame.f_lineno)


def remembering_caller() -> Callable[[], Frame]:
    """A quicker `caller`, for one place that is mostly reached through the same frames."""
    known: dict[tuple[int, int, int], tuple[Frame, object]] = {}
    depth = 1

    def find() -> Frame:
        nonlocal depth
        try:
            frame = sys._getframe(depth)
            return known[id(frame.f_code), frame.f_lasti, depth][0]
        except (KeyError, ValueError):
            frame, depth = _users_frame(sys._getframe(1)), 1
        while sys._getframe(depth) is not frame:
            depth += 1
        line = _frame(frame.f_code.co_filename, frame.f_lineno)
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        known[id(frame.f_code), frame.f_lasti, depth] = (
            line,
            frame.f_code,
        )  # so its id stays its own
        return line

    return find


def users_direct_call() -> FrameType | None:
    """The frame that has called the one that asks, if it is the user's."""
    frame = sys._getframe(1).f_back
    return frame if frame and is_users(frame) else None


def is_users(frame: FrameType) -> bool:
    return not (_in_library(frame) or _wraps_a_kernel(frame))


def _users_frame(frame: FrameType) -> FrameType:
    while (outer := frame.f_back) is not None:
        module = frame.f_globals.get("__name__")
        if module not in _library_modules and is_users(frame):
            break
        frame = outer
    return frame


def _in_library(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    if module is None:  # torch.compile makes its wrappers with `exec`
        return frame.f_code.co_filename.startswith(("<", *torch.__path__))
    if module.partition(".")[0] in _LIBRARIES:
        _library_modules.add(module)
    return module in _library_modules


def _wraps_a_kernel(frame: FrameType) -> bool:
    """Libraries subclass and wrap Triton's autotuner. Every launch would then have one line."""
    # Reading `f_locals` keeps a frame's tensors alive, so leave alone what is no wrapper.
    code = frame.f_code
    forwards = code.co_varnames[:1] == ("self",) and bool(code.co_flags & inspect.CO_VARARGS)
    return forwards and isinstance(frame.f_locals.get("self"), KernelInterface)
