"""Adds a launch to the deferred work."""

import copy
import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.capture import tables
from tilewright.capture.deferral import Run
from tilewright.compat.fast.arguments import pack_arguments
from tilewright.compat.fast.layouts import extent_bytes
from tilewright.compat.triton.arguments import pointer_to
from tilewright.fuse.body import Binding
from tilewright.fuse.order import Span
from tilewright.fuse.pending import MARKS, Pending
from tilewright.fuse.work import MAX_PROGRAMS, Call, Solitary, Work
from tilewright.ir.location import Frame
from tilewright.launch import Grid, Launch, extent

_MAX_HEIGHT = 65535  # of a grid, and its depth


@dataclass(frozen=True, eq=False)
class _Entry:
    binding: Binding
    caller: Frame
    obstacle: str | None

    @property
    def slots(self) -> int:
        return len(self.binding.parameters)

    def work(self, pending: Pending, number: int, first_slot: int) -> Iterator[Work]:
        body, parameters = self.binding.body, self.binding.parameters
        x, y, z, mark = pending.marks[number * MARKS : (number + 1) * MARKS]
        slots, item = range(first_slot, first_slot + self.slots), None if mark < 0 else mark
        words = pending.words[slots.start : slots.stop]
        spans = [
            Span(word, word + size_bytes, bool(pending.writes[slot]), f"`{_name(each, item)}`")
            for each, slot, word in zip(parameters, slots, words, strict=True)
            if (size_bytes := pending.extents[slot])
        ]
        basics = body.name, self.caller, spans
        if self.obstacle:
            yield Solitary(*basics, self.obstacle, lambda later: later.runs[number]())
        else:
            yield Call(*basics, body, self.binding.hints, (x, y, z), words, slots, parameters, item)


entry_of = functools.lru_cache(maxsize=1 << 14)(_Entry)


def _name(parameter: Any, item: int | None) -> str:
    return parameter.name if item is None else f"{parameter.name}[{item}]"


def defer_launch(
    pending: Pending, launch: Launch[Any], binding: Binding, run: Run, item: int | None
) -> str | None:
    """Returns the reason if it cannot be deferred."""
    grid, values, caller, device = launch.grid, tuple(launch.args), launch.caller, launch.device
    effects = binding.body.effects
    if effects.unbounded:
        return effects.unbounded
    native = binding.format and pack_arguments(values, binding.format, device, pending.storages)
    if isinstance(packed := native or _packed(pending, launch, binding), str):
        return packed
    obstacle, half = binding.obstacle or _grid_obstacle(grid), len(packed) >> 1
    if obstacle:
        pending.runs[len(pending.entries)] = functools.partial(run, _frozen(values))
    pending.marks.extend((*((0, 0, 0) if obstacle else grid), -1 if item is None else item))
    pending.words.frombytes(packed[:half])
    pending.extents.frombytes(packed[half:])
    pending.writes.frombytes(binding.writes)
    pending.entries.append(entry_of(binding, caller, obstacle))
    if tables.launches_are_inspected():
        add_views(pending, values, item)
    return None


def add_views(pending: Pending, values: Sequence[Any], item: int | None) -> None:
    """Of the latest entry, which is a launch with these arguments."""
    entry: Any = pending.entries[-1]
    binding, first_slot = entry.binding, len(pending.words) - entry.slots
    leaves = binding.leaves(values)
    for at, _, is_descriptor in binding.tensors:
        if not is_descriptor:
            pointer = pointer_to(_name(binding.parameters[at], item), leaves[at])
            pending.views[first_slot + at] = _always(pointer)


def _packed(pending: Pending, launch: Launch[Any], binding: Binding) -> bytes | str:
    """As `pack_arguments`, for any arguments. Gives the reason if it cannot."""
    words, extents = binding.leaves(launch.args), array("q", [0]) * len(binding.parameters)
    for at, is_used, is_descriptor in binding.tensors:
        tensor = _tensor_in(value := words[at])
        if tensor is None or tensor.get_device() != launch.device:
            return f"`{binding.parameters[at].name}` is not a tensor on the current GPU"
        words[at] = address = tensor.data_ptr()
        if address and is_used:
            pending.storages.append(tensor.untyped_storage())
            extents[at] = _descriptor_bytes(value) if is_descriptor else extent_bytes(tensor)
    return binding.pack(words) + extents.tobytes()


def _tensor_in(value: Any) -> torch.Tensor | None:
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return tensor if isinstance(tensor, torch.Tensor) else None


def _always(value: Any) -> Callable[[], Any]:
    return lambda: value


def _grid_obstacle(grid: Grid) -> str | None:
    x, y, z = grid
    if not (x >= 0 and 0 <= y <= _MAX_HEIGHT and 0 <= z <= _MAX_HEIGHT):
        return "its grid is one that the GPU refuses"
    if x * y * z > MAX_PROGRAMS:
        return f"it has more than {MAX_PROGRAMS} programs"
    return None


def _descriptor_bytes(descriptor: Any) -> int:
    return extent(descriptor.shape, descriptor.strides) * descriptor.base.itemsize


def _frozen(value: Any) -> Any:
    """A copy that does not follow a later `tensor.data = ...` or a change to a descriptor."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, tuple):
        members = map(_frozen, value)
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    if isinstance(getattr(value, "base", None), torch.Tensor):
        value = copy.copy(value)
        value.base = value.base.detach()
    return value
