"""Turns a launch into a piece of work."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.capture import tables
from tilewright.capture.arguments import pointer_to
from tilewright.capture.deferral import Grid, Run
from tilewright.capture.specialization import Specialization
from tilewright.fuse.body import binding_of
from tilewright.fuse.order import Span
from tilewright.fuse.work import MAX_PROGRAMS, Call, Solitary, extent_bytes, word_of
from tilewright.ir.location import Frame

_MAX_HEIGHT = 65535  # of a grid, and its depth


def work_of(
    kernel: Specialization,
    grid: Grid,
    values: Sequence[Any],
    run: Run,
    caller: Frame,
    device: int,
    item: int | None,
    keep: Callable[[torch.Tensor], object],
) -> Call | Solitary | str:
    """If the launch cannot even be put off, the reason. `keep` holds a tensor's memory."""
    binding = binding_of(kernel)
    body, effects = binding.body, binding.body.effects
    if effects.unbounded:
        return effects.unbounded
    inspected, suffix = tables.launches_are_inspected(), "" if item is None else f"[{item}]"
    words, spans, views = [], [], {}
    for at, parameter in enumerate(binding.parameters):
        value = values[parameter.path[0]]
        for index in parameter.path[1:]:
            value = value[index]
        is_descriptor = parameter.kind.startswith("tensordesc")
        if parameter.kind[0] != "*" and not is_descriptor:
            words.append(0 if binding.obstacle else word_of(parameter.kind, value))
            continue
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
        if not isinstance(tensor, torch.Tensor) or tensor.get_device() != device:
            return f"`{parameter.name}` is not a tensor on the current GPU"
        address = tensor.data_ptr()
        words.append(address)
        if address:
            keep(tensor)
            end = address + (_descriptor_bytes(value) if is_descriptor else extent_bytes(tensor))
            if parameter.position in effects.writes or parameter.position in effects.reads:
                writes = parameter.position in effects.writes
                spans.append(Span(address, end, writes, f"`{parameter.name}{suffix}`"))
        if inspected and not is_descriptor:
            views[at] = pointer_to(parameter.name + suffix, value)

    if obstacle := binding.obstacle or _grid_obstacle(grid):
        frozen = _frozen(tuple(values))
        return Solitary(body.name, caller, spans, obstacle, lambda: run(frozen))
    return Call(
        body.name, caller, spans, body, binding.hints, grid, words, views, binding.parameters, item
    )


def _grid_obstacle(grid: Grid) -> str | None:
    if min(grid) < 0 or max(grid[1:]) > _MAX_HEIGHT:
        return "its grid is one that the GPU refuses"
    if math.prod(grid) > MAX_PROGRAMS:
        return f"it has more than {MAX_PROGRAMS} programs"
    return None


def _descriptor_bytes(descriptor: Any) -> int:
    steps = zip(descriptor.shape, descriptor.strides, strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * descriptor.base.itemsize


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
