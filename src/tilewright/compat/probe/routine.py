"""Hands a kernel's routine launches to routine.cpp.

That takes less time than Triton's launcher, by about what CUPTI adds, so the host keeps its pace.
"""

import ctypes
import sys
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.nvidia.driver import CudaLauncher

from tilewright.compat import hooks
from tilewright.compat.fast import driver_calls, tensors
from tilewright.compat.probe.launches import FIRST_VALUE, Arguments, Observed
from tilewright.compat.probe.library import with_gil

_TENSOR, _INTEGER, _FLOAT = range(3)
_NOT_IN_KEY, _BY_VALUE, _BY_SIZE = range(3)
_MAX_SLOTS, _MAX_ENTRIES = 96, 4096
_TYPES = {
    "fp32": (_FLOAT, 0, 0),
    **dict.fromkeys(("i1", "u1"), (_INTEGER, 0, 1)),
    **{f"i{n}": (_INTEGER, -(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    **{f"u{n}": (_INTEGER, 0, min(2**n, 2**63) - 1) for n in (8, 16, 32, 64)},
}
_CALLS_NAME, _SKIPPED_FRAMES = sys.intern("calls"), 1


@dataclass(frozen=True)
class Counting:
    """A launch to make first. Its arguments are some of the kernel's, and then the `last`."""

    compiled: Any
    programs: int
    last: Sequence[int | torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Routine:
    """The numbers are those of the kernel's parameters."""

    keyed: Collection[int]  # launches are alike if they agree in these, and in their grids
    sized: Collection[int]  # and in the sizes of these
    counted: Collection[int] | None  # what a counting launch takes, if there is one
    captures: dict[int, Any]  # while it has items, Python makes the counting launches
    # Of a launch that Python has just made: its site, unless the next like it needs Python too.
    settle: Callable[[Arguments], tuple[int, Counting | None] | None]


class _Plan(bytes):
    held: object  # what it has the addresses of


def take_over(observed: Observed, count: int, routine: Routine) -> None:
    """For launches with this many arguments, until `wrapping` starts afresh or ends.

    It does nothing for a kernel that needs more of a launcher than plain tensors and numbers.
    """
    launcher, entries = observed.launcher, dict[bytes, bytes]()
    if not observed.has_plain_launch or (slots := _slots(observed, routine)) is None:
        return

    def slow(key: bytes | None, *arguments: Any) -> None:
        CudaLauncher.__call__(launcher, *arguments)
        if key and (settled := routine.settle(arguments)):
            if len(entries) >= _MAX_ENTRIES:
                entries.clear()
            entries[key] = _entry(*settled)

    handlers, types = (
        hooks.GPU_LAUNCH.handlers,
        (torch.Tensor, torch.nn.Parameter, int, bool, float),
    )
    held = entries, slow, handlers, routine.captures, _CALLS_NAME, sys._getframe, _SKIPPED_FRAMES
    words = [driver_calls.launch_address(), *map(id, held + types), tensors.handle_word(), count]
    words += (*driver_calls.shape_of(observed.compiled), routine.counted is not None, len(slots))
    plan = _Plan(array("q", [*words, *(word for slot in slots for word in slot)]))
    plan.held = held
    call = with_gil("tw_routine_launcher", ctypes.py_object, ctypes.py_object)(plan)
    # A class of its own keeps the launcher all that it was to whoever holds it.
    launcher.__class__ = type("CudaLauncher", (CudaLauncher,), {"__call__": call, "is_taken": True})


def _slots(observed: Observed, routine: Routine) -> list[tuple[int, ...]] | None:
    slots = []
    for at, parameter in enumerate(observed.kernel.parameters):
        form = (_TENSOR, 0, 0) if parameter.kind[0] == "*" else _TYPES.get(parameter.kind)
        if form is None or len(parameter.path) > 1 or at == _MAX_SLOTS:
            return None
        in_key = _BY_VALUE if at in routine.keyed else _NOT_IN_KEY
        in_key = _BY_SIZE if at in routine.sized else in_key
        place = FIRST_VALUE + int(parameter.path[0])
        slots.append((place, *form, in_key, at in (routine.counted or ())))
    return slots


def _entry(site: int, counting: Counting | None) -> bytes:
    words = [site]
    if counting:
        compiled = counting.compiled
        words += (compiled.function, counting.programs, *driver_calls.shape_of(compiled))
        words += (
            driver_calls.device_address(each) if isinstance(each, torch.Tensor) else each
            for each in counting.last
        )
    return array("q", words).tobytes()
