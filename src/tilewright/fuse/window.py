"""Collects work that has been put off, and submits it in as few launches as its order allows."""

import contextlib
import functools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright.capture import tables
from tilewright.capture.claim import Claim
from tilewright.capture.deferral import Grid, Run
from tilewright.capture.launch import Pointer
from tilewright.capture.launcher import caller
from tilewright.capture.layouts import PLAIN
from tilewright.capture.schemas import schema_of
from tilewright.capture.specialization import Specialization
from tilewright.capture.streams import current_device, raw_stream
from tilewright.fuse.batch import Batch
from tilewright.fuse.calls import work_of
from tilewright.fuse.chain import call_of, levels_of
from tilewright.fuse.explain import Fusion, Made, conflict_text, made_of, op_text
from tilewright.fuse.formulas import operands_of
from tilewright.fuse.order import Order, Span, order_of
from tilewright.fuse.partition import partition
from tilewright.fuse.pointwise import Recognised, recognise
from tilewright.fuse.work import MAX_PROGRAMS, Call, Memory, Solitary, Step, Work, extent_bytes
from tilewright.hardware import Gpu, gpu_from_properties

_MAX_PROGRAMS_TOGETHER = 4 * MAX_PROGRAMS
_MEMORY_SHARE = 8  # work is submitted once it keeps this part of the GPU's memory from being freed
_MAX_LEFT_OUT = 20


class Window:
    """The listener of one call of a fused function."""

    def __init__(self) -> None:
        self.item: int | None = None  # of the `foreach` that is making the launches
        self.batches: list[tuple[Batch, list[Call]]] | None = None  # set it to have them kept
        self._made: list[Made] = []
        self._left_out: dict[str, None] = {}
        self._interruption: str | None = None
        self._place = 0, 0  # the device and the stream of the work that is waiting
        self._clear()

    def _clear(self) -> None:
        self.work: list[Work] = []
        self._storages: dict[int, Claim] = {}
        self._temporaries: set[int] = set()
        self._allocated_bytes = 0
        self._edges, self._indexed = array("q"), 0  # the spans of the work so far, for numpy

    @property
    def fusion(self) -> Fusion:
        return Fusion(self._made, tuple(self._left_out))

    def launch(self, kernel: Specialization, grid: Grid, values: Sequence[Any], run: Run) -> None:
        if 0 in grid:
            return
        device, place = self._follow_stream(), caller()
        piece = tables.obstacle() or work_of(
            kernel, grid, values, run, place, device, self.item, self._keep
        )
        if isinstance(piece, Work):
            self.work.append(piece)
            return
        name = kernel.source.name
        self.settle(f"{op_text(name, place)}, where {piece}")
        run(values)
        self._made.append(made_of([Work(name, place, ())], [f"is not fused: {piece}"]))

    def torch_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        device = current_device()
        found = None if tables.obstacle() else recognise(op, args, kwargs, device)
        if isinstance(found, Recognised):
            results = self._put_off(found)
            if results is not None:
                return results[0] if not found.listed else None if found.in_place else results
            found = "its operands overlap in part"
        if found and len(self._left_out) < _MAX_LEFT_OUT:
            self._left_out[f"{op_text(op.__name__, caller())}: {found}"] = None
        if self.work and self._must_precede(op, args, kwargs):
            self.settle(f"{op_text(op.__name__, caller())}, which may need what came before")
        result = op(*args, **kwargs)
        if self.work and type(result) is Tensor and result.is_cuda and not schema_of(op).aliases:
            self._note_allocation(result)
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
        for piece in self.work[self._indexed :]:
            for span in piece.spans:
                self._edges.extend(span[:3])
        self._indexed = len(self.work)
        begins, ends, written = np.frombuffer(self._edges, np.int64).reshape(-1, 3).T
        begin = tensor.data_ptr()
        overlaps = (begins < begin + extent_bytes(tensor)) & (begin < ends)
        return bool((overlaps if writes else overlaps & (written > 0)).any())

    def _put_off(self, op: Recognised) -> list[Tensor] | None:
        """The op's results, which are yet to be computed. None if it must be left to torch."""
        self._follow_stream()
        if op.in_place and any(_overlaps_in_part(operands) for _, operands in op.items):
            return None
        place, results = caller(), []
        for match, (first, *others) in op.items:
            result = first if op.in_place else torch.empty_like(first, dtype=match.dtype)
            results.append(result)
            if not result.numel():
                continue
            out = self._memory(result)
            inputs = [first if "a" in operands_of(match.formula) else None, *others]
            operands = [self._memory(x) if isinstance(x, Tensor) else x for x in inputs]
            spans = [_span(x, out, writes=False) for x in operands if isinstance(x, Memory)]
            spans.append(_span(out, out, writes=True))
            self.work.append(Step(op.name, place, spans, match.formula, operands, out))
            if not op.in_place:
                self._temporaries.add(out.storage)
                self._note_allocation(result)
        return results

    def _keep(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages[id(storage)] = Claim(storage)
        return id(storage)

    def _memory(self, tensor: Tensor) -> Memory:
        return Memory(tensor.data_ptr(), tensor.dtype, tensor.numel(), self._keep(tensor))

    def _note_allocation(self, tensor: Tensor) -> None:
        self._allocated_bytes += tensor.numel() * tensor.itemsize
        if self._allocated_bytes > self._gpu.memory_bytes // _MEMORY_SHARE:
            self.settle(f"new tensors took 1/{_MEMORY_SHARE} of the GPU's memory")

    def _follow_stream(self) -> int:
        """Work is only fused with that of the same stream. Gives the current device."""
        device = current_device()
        place = device, raw_stream(device)
        if self.work and place != self._place:
            self.settle("a change of stream")
        if not self.work:
            self._place, self._stream = place, torch.cuda.current_stream()
            self._gpu = _gpu_of(tables.compilation_key(device))
        return device

    def settle(self, reason: str) -> None:
        if not self.work:
            return
        work, order = self.work, order_of([piece.spans for piece in self.work])
        try:
            with self._on_its_stream():
                for number, level in enumerate(self._levels(order)):
                    cause = order.causes.get(number)
                    self._submit(level, conflict_text(cause, work) if cause else self._interruption)
        finally:
            self._clear()
        self._interruption = f"comes after {reason}"

    def _on_its_stream(self) -> contextlib.AbstractContextManager[Any]:
        device = current_device()
        if (device, raw_stream(device)) == self._place:
            return contextlib.nullcontext()
        return torch.cuda.stream(self._stream)

    def _levels(self, order: Order) -> list[list[Work]]:
        dropped = {key for key in self._temporaries if self._storages[key].is_last()}
        view_of = self._view_of if tables.launches_are_inspected() else None
        return levels_of(self.work, order, dropped, functools.partial(call_of, view_of=view_of))

    def _view_of(self, name: str, memory: Memory) -> Pointer:
        storage, dtype = self._storages[memory.storage].storage, memory.dtype
        layout = str(dtype).removeprefix("torch."), dtype.itemsize, (memory.elements,), (1,)
        return Pointer(name, memory.address, *layout, storage.data_ptr(), storage.nbytes(), storage)

    def _submit(self, level: Sequence[Work], cause: str | None) -> None:
        calls = [piece for piece in level if isinstance(piece, Call)]
        for group in partition(tuple({call.body: None for call in calls}), self._gpu):
            apart = group.apart
            for part in _parts([call for call in calls if call.body in group.bodies]):
                batch = Batch(group, part, self._place[0])
                batch.launch(
                    (batch.position(row, at), view)
                    for row, call in enumerate(part)
                    for at, view in call.views.items()
                )
                self._made.append(made_of(part, [cause, apart and f"stands apart: {apart}"]))
                if self.batches is not None:
                    self.batches.append((batch, part))
                cause, apart = None, f"a launch has at most {_MAX_PROGRAMS_TOGETHER} programs"
        for piece in level:
            if isinstance(piece, Solitary):
                piece.run()
                self._made.append(made_of([piece], [f"is not fused: {piece.reason}"]))


def _parts(calls: list[Call]) -> Iterator[list[Call]]:
    start = programs = 0
    for index, call in enumerate(calls):
        if programs + math.prod(call.grid) > _MAX_PROGRAMS_TOGETHER:
            yield calls[start:index]
            start, programs = index, 0
        programs += math.prod(call.grid)
    yield calls[start:]


def _span(memory: Memory, out: Memory, *, writes: bool) -> Span:
    end = memory.address + memory.elements * memory.dtype.itemsize
    lanes = memory[:3] if memory.elements == out.elements else None
    return Span(memory.address, end, writes, "a tensor", lanes)


def _overlaps_in_part(operands: Sequence[Any]) -> bool:
    out, *others = (value for value in operands if isinstance(value, Tensor))
    begin, end = out.data_ptr(), out.data_ptr() + out.nbytes
    for other in others:
        start = other.data_ptr()
        same = start == begin and other.dtype == out.dtype and other.numel() == out.numel()
        if not same and start < end and begin < start + other.nbytes:
            return True
    return False


@functools.cache
def _gpu_of(key: tuple[int, object]) -> Gpu:
    return gpu_from_properties(torch.cuda.get_device_properties(key[0]))
