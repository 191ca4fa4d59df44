"""Collects work that has been put off, and submits it in as few launches as its order allows."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.capture import tables
from tilewright.capture.deferral import Grid, Run
from tilewright.capture.launcher import caller
from tilewright.capture.layouts import PLAIN, extent_bytes
from tilewright.capture.schemas import schema_of
from tilewright.capture.specialization import Specialization
from tilewright.capture.streams import current_device, raw_stream
from tilewright.fuse import ops
from tilewright.fuse.batch import Batch
from tilewright.fuse.calls import put_off_launch
from tilewright.fuse.explain import Fusion, Made, made_of, op_text
from tilewright.fuse.pending import Pending
from tilewright.fuse.schedule import schedule_of
from tilewright.fuse.work import Call, Work
from tilewright.hardware import Gpu, gpu_from_properties

_MEMORY_SHARE = 8  # work is submitted once it keeps this part of the GPU's memory from being freed
_MAX_LEFT_OUT = 20
_ITEM = torch.ops.aten._local_scalar_dense.default


class Window:
    """The listener of one call of a fused function."""

    def __init__(self) -> None:
        self.item: int | None = None  # of the `foreach` that is making the launches
        self.batches: list[tuple[Batch, list[Call]]] = []
        self._made: list[Made] = []
        self._left_out: dict[str, None] = {}
        self._interruption: str | None = None
        self._place = 0, 0  # the device and the stream of the work that is waiting
        self._pending = Pending()

    @property
    def fusion(self) -> Fusion:
        return Fusion(self._made, tuple(self._left_out))

    def launch(self, kernel: Specialization, grid: Grid, values: Sequence[Any], run: Run) -> None:
        if 0 in grid:
            return
        device, place = self._follow_stream(), caller()
        obstacle = tables.obstacle() or put_off_launch(
            self._pending, kernel, grid, values, run, place, device, self.item
        )
        if obstacle:
            name = kernel.source.name
            self.settle(f"{op_text(name, place)}, where {obstacle}")
            run(values)
            self._made.append(made_of([Work(name, place, ())], [f"is not fused: {obstacle}"]))

    def torch_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is _ITEM and args[0].is_cpu:  # torch's optimizers make two such calls a tensor
            return op(*args)
        found = None if tables.obstacle() else ops.find(op, args, kwargs, current_device())
        if isinstance(found, ops.Found):
            self._follow_stream()
            result = ops.put_off_op(self._pending, found, caller())
            self._limit_memory()
            return result
        if found and len(self._left_out) < _MAX_LEFT_OUT:
            self._left_out[f"{op_text(op.__name__, caller())}: {found}"] = None
        if self._pending.entries and self._must_precede(op, args, kwargs):
            self.settle(f"{op_text(op.__name__, caller())}, which may need what came before")
        result = op(*args, **kwargs)
        is_new = type(result) is Tensor and result.is_cuda and not schema_of(op).aliases
        if is_new and self._pending.entries:
            self._pending.allocated_bytes += result.numel() * result.itemsize
            self._limit_memory()
        return result

    def _must_precede(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the work that is waiting has to run before the op."""
        schema = schema_of(op)
        if not schema.touches_data or not schema.trusted:
            return schema.touches_data
        for name, given in (*zip(schema.arguments, args, strict=False), *kwargs.items()):
            for value in given if isinstance(given, list | tuple) else [given]:
                if not isinstance(value, Tensor):
                    continue
                if type(value) not in PLAIN or value.layout != torch.strided or value.is_nested:
                    return True
                if name in schema.resized:
                    value = torch.empty(0, dtype=torch.uint8, device=value.device).set_(
                        value.untyped_storage()
                    )
                if value.is_cuda and self._conflicts_with(value, name in schema.written):
                    return True
        return False

    def _conflicts_with(self, tensor: Tensor, writes: bool) -> bool:
        begin = tensor.data_ptr()
        return self._pending.conflicts_with(begin, begin + extent_bytes(tensor), writes=writes)

    def _limit_memory(self) -> None:
        if self._pending.allocated_bytes > self._gpu.memory_bytes // _MEMORY_SHARE:
            self.settle(f"new tensors took 1/{_MEMORY_SHARE} of the GPU's memory")

    def _follow_stream(self) -> int:
        """Work is only fused with that of the same stream. Gives the current device."""
        device = current_device()
        place = device, raw_stream(device)
        if self._pending.entries and place != self._place:
            self.settle("a change of stream")
        if not self._pending.entries:
            self._place, self._stream = place, torch.cuda.current_stream()
            self._gpu = _gpu_of(tables.compilation_key(device))
        return device

    def settle(self, reason: str) -> None:
        if not self._pending.entries:
            return
        pending, self._pending = self._pending, Pending()
        with self._on_its_stream():
            schedule = schedule_of(pending, self._place[0], self._gpu, self._interruption)
            for action in schedule.actions:
                action(pending)
        self._made += schedule.made
        self.batches += schedule.batches
        self._interruption = f"comes after {reason}"

    def _on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        device = current_device()
        if (device, raw_stream(device)) == self._place:
            return contextlib.nullcontext()
        return torch.cuda.stream(self._stream)


@functools.cache
def _gpu_of(key: tuple[int, object]) -> Gpu:
    return gpu_from_properties(torch.cuda.get_device_properties(key[0]))
