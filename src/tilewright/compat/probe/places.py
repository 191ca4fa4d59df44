"""Names for the lines and the nn.Modules that the probe finds on Python's stack."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType

import torch

from tilewright.compat.callers import is_users
from tilewright.compat.probe.library import probe, with_gil
from tilewright.compat.torch.dynamo import never_traced
from tilewright.ir.dataflow import Numbering
from tilewright.ir.location import Frame

_LIBRARY, _USER, _MODULE_CALL, _BACKWARD_CALL = range(4)
_CALL = torch.nn.Module._wrapped_call_impl.__code__
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__

# They belong to the process, as the graphs that refer to them do. The first of each is unknown.
_lines, _paths = Numbering({None: 0}), Numbering({None: 0})
_names: dict[int, str] = {}  # by the id of a module, since one may have no hash


def lines() -> list[Frame | None]:
    return list(_lines)


def module_paths() -> list[str | None]:
    return list(_paths)


def begin() -> None:
    """Before the probe watches ops."""
    probe().tw_watch_places(_role_of, _line_of, _module_of)


@functools.cache
def launch_locator() -> Callable[[int], object]:
    """A function that notes where this thread's next Triton launch comes from.

    It takes the number of frames, from its caller's outwards, that are known not to be the user's.
    """
    return with_gil("tw_launch_locator", ctypes.py_object, ctypes.py_object)(sys._getframe)


@never_traced
def _role_of(frame: FrameType) -> int:
    roles = {id(_CALL): _MODULE_CALL, id(_BACKWARD): _BACKWARD_CALL}
    return roles.get(id(frame.f_code), _USER if is_users(frame) else _LIBRARY)


@never_traced
def _line_of(frame: FrameType) -> int:
    return _lines[Frame(frame.f_code.co_filename, frame.f_lineno or 0)]


@never_traced
def _module_of(innermost: FrameType) -> int:
    """A path starts with the class of the outermost module that is being called."""
    modules = []
    frame: FrameType | None = innermost
    while frame is not None:
        if frame.f_code is _CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    path = ""
    for module in reversed(modules):
        if id(module) not in _names:  # the outermost, or one that none of those around it holds
            kind = type(module._modules.get("_orig_mod", module))  # torch.compile wraps it
            _name_tree(module, f"{path}.{kind.__name__}".lstrip("."))
        path = _names[id(module)]
    return _paths[path]


def _name_tree(root: torch.nn.Module, path: str) -> None:
    for name, module in root.named_modules(prefix=path):
        _forget(id(module))  # it may have been called by itself before
        weakref.finalize(module, _forget, id(module)).atexit = False
        _names[id(module)] = sys.intern(name.replace("._orig_mod", ""))


@never_traced
def _forget(address: int) -> None:
    if _names.pop(address, None) is not None:
        with_gil("tw_forget_module", None, ctypes.c_void_p)(address)
