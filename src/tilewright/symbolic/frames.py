"""Tells the user's code from that of the libraries under it."""

import contextlib
import functools
import inspect
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from tilewright.compat import callers
from tilewright.compat.torch.modules import running_modules
from tilewright.ir.location import Frame

_LIBRARIES = frozenset({"torch", "triton", "numpy", "tilewright", *sys.stdlib_module_names})
_STANDARD = sysconfig.get_path("stdlib"), "<frozen "
# These only pass a question on.
_BETWEEN = ("tilewright.symbolic.", "torch.overrides", "torch.utils._device", "abc")


def is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__") or ""
    return "site-packages" in file or "dist-packages" in file


def caller() -> Frame:
    """The innermost line of the user's code, even from inside the standard library."""
    line = callers.caller()
    if line.file.startswith(_STANDARD) and "-packages" not in line.file:
        for frame in outer_frames():
            if not is_library(frame.f_globals.get("__name__")):
                return Frame(frame.f_code.co_filename, frame.f_lineno)
    return line


def context() -> str:
    """The path of the module that is running, and the user's line if that is a library's code."""
    modules, parts = running_modules(), []
    if modules:
        names = []
        for inner, outer in itertools.pairwise(modules):
            # Layers are in a list, and searching all of a model for each would take quadratic time.
            children = list(outer.named_children())
            layers = ((f"{a}.{b}", m) for a, own in children for b, m in own.named_children())
            known = itertools.chain(children, layers, outer.named_modules())
            names.append(next((n for n, each in known if each is inner), type(inner).__name__))
        path = ".".join([type(modules[-1]).__name__, *reversed(names)])
        parts.append(f"in `{path}`" + f", a {type(modules[0]).__name__}" * bool(names))
    frames = ((frame, frame.f_globals.get("__name__")) for frame in outer_frames())
    outside = ((frame, name) for frame, name in frames if name and not is_library(name))
    if is_installed(next(outside, (None, None))[1]):
        own = next((frame for frame, name in outside if not is_installed(name)), None)
        parts += [f"called from {Frame(own.f_code.co_filename, own.f_lineno)}"] if own else []
    return ", ".join(parts)


def outer_frames() -> Iterator[FrameType]:
    """From the frame that iterates."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def place(line: Frame) -> str:
    return f"{PurePath(line.file).name}:{line.line}"


def asked_by_user() -> bool:
    """Whether the user's own code wants to know, and not torch, Triton or `tw.matmul`."""
    return not is_library(asking_module(3))


def asking_module(depth: int = 2) -> str | None:
    """That of the code which has called the caller."""
    for frame in itertools.islice(outer_frames(), depth, None):
        module = frame.f_globals.get("__name__")
        is_capture = frame.f_code.co_name in ("logged", "replay_call", "_run_subject")
        if is_capture or not str(module).startswith(_BETWEEN):
            return module
    return __name__


def home_of(function: Any) -> Frame:
    """Where the function is defined, or else the line that passed it."""
    for _ in range(16):
        inner = (getattr(function, name, None) for name in ("__wrapped__", "__func__", "forward"))
        wrapped = function.func if isinstance(function, functools.partial) else None
        if (wrapped := next(filter(callable, (wrapped, *inner)), None)) is None:
            break
        function = wrapped
    with contextlib.suppress(AttributeError):
        code = getattr(function, "__code__", None) or type(function).__call__.__code__
        return Frame(code.co_filename, code.co_firstlineno)
    return caller()
