"""The functions of arguments.cpp, which read the arguments of a launch and record it."""

import contextvars
import ctypes
import sys
from array import array
from collections.abc import Callable, Container, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from tilewright.compat.fast.layouts import shims
from tilewright.compat.fast.tensors import builtin
from tilewright.ir.location import Frame
from tilewright.launch import Parameter

_LETTERS = {"fp32": "f", "i1": "?", "u1": "?"} | {s + n: "q" for s in "iu" for n in ("32", "64")}
_NAMES = tuple(map(sys.intern, ("untyped_storage", "frombytes", "run", "debug")))
_MAX_CALLERS = 1024


class Shortcut(NamedTuple):
    """How to record a call that passes the same kinds of value as an earlier one."""

    constants: tuple[Any, ...]  # one for each value that is given; None if its kind says enough
    guards: tuple[
        Any, ...
    ]  # in threes: a dict, a key, and the very object, or the dict if it has none
    hooks: list[Any]  # must be empty
    defaults: tuple[Any, ...]  # follow the values that are given
    format: bytes
    writes: bytes
    program_bytes: int
    entry: object
    names: tuple[str, ...]  # of the values, and then of the defaults
    held: object  # what the key has the addresses of


class Numbers(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("device", "most_programs", "loaded_bytes")),
        ("enough_bytes", ctypes.c_int64),  # past this, only Python records a launch
        ("thread", ctypes.c_ulong),
        ("in_queue", ctypes.POINTER(ctypes.c_bool)),  # is set while tensors are asked
    )


class Journal(NamedTuple):
    """What a recorded launch is appended to."""

    shortcuts: dict[bytes, tuple[Shortcut, ...]]
    entries: list[Any]
    marks: "array[int]"
    words: "array[int]"
    extents: "array[int]"
    writes: "array[int]"
    storages: list[object]
    numbers: Numbers
    context: list[contextvars.Context]  # that of the latest launch, which has Triton's allocator


class Opening(NamedTuple):
    """Lets `direct_launch` record in a journal."""

    journal: Journal
    run: object  # what a kernel's class must have under this name
    probes: tuple[Any, ...]  # in twos: a function, and what it must give


class Direct(NamedTuple):
    """The last two take a function, a grid, `args`, and `kwargs` if there are any."""

    open: list[Opening | None]  # has one item. Whoever takes the work apart clears it first
    callers: dict[int, tuple[Frame, object]]
    knobs: object  # has Triton's `debug`
    result: Callable[..., Any]  # of a launch that was recorded
    fallback: Callable[..., Any]  # makes any other

    def note_caller(self, frame: FrameType, line: Frame) -> None:
        if len(self.callers) >= _MAX_CALLERS:
            self.callers.clear()
        self.callers[id(frame.f_code) << 17 | frame.f_lasti] = line, frame.f_code


def _get_value(count: Any) -> Any:
    return count.item() if isinstance(count, torch.Tensor) else count


def _function(name: str, direct: Direct | None = None) -> Callable[..., Any]:
    known = torch.nn.Parameter, int, float, bool, str, tuple, None, *_NAMES, direct, _get_value
    float32 = shims().aoti_torch_dtype_float32()
    return builtin(name, *map(id, known), float32, held=direct, keywords=bool(direct))


def direct_launch(direct: Direct) -> Callable[..., Any]:
    """Stands for `kernel[grid](...)`, given the kernel, the grid and then the arguments."""
    return _function("tw_launch", direct)


# As `_get_value` in torch's optimizers, but a float32 on the CPU is read with no op.
step_count: Callable[[Any], Any] = _function("tw_step_count")

# Of a function, its caller, Triton's `debug`, `args` and `kwargs`. It has the addresses of the
# first three and of the keywords, and is empty if a tensor cannot be read.
key_of_call: Callable[[object, object, object, tuple[Any, ...], dict[str, Any]], bytes]
key_of_call = _function("tw_key_of_call")

# Of the same, and then a `Journal`, a grid and an item. It gives None if it has not recorded the
# launch. With None for the grid, it only finds the shortcut.
record_launch: Callable[..., Shortcut | None] = _function("tw_record_launch")

# Of values, a format, a device, and a list that gets the storages in use. It gives the words and
# then their extents, or nothing if a value is not of the plain type.
pack_arguments: Callable[[tuple[Any, ...], bytes, int, list[object]], bytes]
pack_arguments = _function("tw_pack_arguments")


def format_of(parameters: Sequence[Parameter], touched: Container[int]) -> bytes:
    """Two bytes for each word: the index of a value, and a letter. Empty if there is none."""
    pairs: list[int] = []
    for at, parameter in enumerate(parameters):
        is_pointer, (place, *within) = parameter.kind[0] == "*", parameter.path
        letter = "tT"[at in touched] if is_pointer else _LETTERS.get(parameter.kind)
        if not letter or within or int(place) > 255:
            return b""
        pairs += int(place), ord(letter)
    return bytes(pairs)
