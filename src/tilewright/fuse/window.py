"""Collects work that has been deferred, and submits it in as few launches as its order allows."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.capture import deferral, tables
from tilewright.capture.deferral import Run
from tilewright.capture.scope import Scope, scopes
from tilewright.compat.callers import caller
from tilewright.compat.fast.arguments import Journal, Shortcut, record_launch
from tilewright.compat.fast.layouts import PLAIN, extent_bytes
from tilewright.compat.torch.dispatch import mode_count
from tilewright.compat.torch.schemas import run_op, schema_of
from tilewright.compat.torch.streams import current_device, raw_stream
from tilewright.fuse import shortcuts
from tilewright.fuse.batch import Batch
from tilewright.fuse.body import binding_of
from tilewright.fuse.calls import defer_launch
from tilewright.fuse.explain import Fusion, Made, made_of, op_text, place_text
from tilewright.fuse.pending import Pending
from tilewright.fuse.pointwise import counts, ops, reductions
from tilewright.fuse.schedule import schedule_of
from tilewright.fuse.work import Call, Work
from tilewright.hardware import Gpu, gpu_from_properties
from tilewright.launch import Launch

_MEMORY_SHARE = 8  # work is submitted once it keeps this part of the GPU's memory from being freed
_MAX_LEFT_OUT = 20
_ENOUGH_BYTES = (
    1 << 29
)  # that launches load. The GPU then needs longer than the host to submit them


class Window:
    """The queue of one call of a fused function."""

    def __init__(self) -> None:
        self.item: int | None = None  # of the `foreach` that is making the launches
        self.batches: list[tuple[Batch, list[Call]]] = []
        self._made: list[Made] = []
        self._left_out: dict[str, None] = {}
        self._enough_bytes = _ENOUGH_BYTES
        self._interruption: str | None = None
        self._place = 0, 0  # the device and the stream of the work that is waiting
        self._scopes: list[Scope] = []  # the checks that were open when it began
        self._pending: Pending | None = None
        self._journal: Journal  # while there is such work
        self._error: BaseException | None = None  # of a submission that could not raise it

    @property
    def fusion(self) -> Fusion:
        return Fusion(self._made, tuple(self._left_out))

    def repeat(self, call: deferral.Call, grid: Any, device: int) -> Shortcut | None:
        """This is the host's whole cost of most launches, and is not called `undeferred`."""
        place = device, raw_stream(device)
        with deferral.lock:
            if not (self._pending and place == self._place and scopes == self._scopes):
                if deferral.undeferred(tables.obstacle):
                    return None
                deferral.undeferred(self._pending_on, *place)
            journal = self._journal
            found = record_launch(*call, journal, grid, self.item)
            if found and grid:
                if tables.launches_are_inspected():
                    deferral.undeferred(shortcuts.add_views, self._pending, found, call, self.item)
                elif self.item is None:
                    deferral.open_journal(journal, *place)
                if journal.numbers.loaded_bytes > self._enough_bytes:
                    deferral.undeferred(self._start_the_gpu)
        return found

    def launch(self, launch: Launch[Any], run: Run, call: deferral.Call | None) -> None:
        if 0 in launch.grid:
            return
        with deferral.lock:
            pending = self._pending_on(launch.device, launch.stream)
            self._journal.context[0] = contextvars.copy_context()
            if not (obstacle := tables.obstacle()):
                binding = binding_of(launch.kernel, call is None)
                obstacle = defer_launch(pending, launch, binding, run, self.item)
            if not obstacle:
                if call:
                    shortcuts.remember(self._journal, call, launch, binding)
                numbers = self._journal.numbers
                numbers.loaded_bytes += math.prod(launch.grid) * binding.body.effects.tile_bytes
                if numbers.loaded_bytes > self._enough_bytes:
                    self._start_the_gpu()
        if obstacle:
            name, place = launch.kernel.source.name, launch.caller
            self.flush(f"{op_text(name, place)}, where {obstacle}")
            run(launch.args)
            self._made.append(made_of([Work(name, place, ())], [f"is not fused: {obstacle}"]))

    def torch_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_observed = mode_count() > 0
        if not is_observed and _only_passes(op):
            self._raise_error()
            return op(*args, **kwargs)
        device = current_device()
        find = reductions.find if op in reductions.OPS else ops.find
        found = None if is_observed or tables.obstacle() else find(op, args, kwargs, device)
        if found and not isinstance(found, str):
            return self._defer_op(found, device)
        if found is None and not is_observed and counts.advanced(op, args, kwargs):
            return None
        if found and len(self._left_out) < _MAX_LEFT_OUT:
            self._left_out[f"{op_text(op.__name__, caller())}: {found}"] = None
        with deferral.lock:
            if self._pending and (is_observed or self._must_precede(op, args, kwargs)):
                self.flush(f"{op_text(op.__name__, caller())}, which may need what came before")
        self._raise_error()
        result = run_op(op, args, kwargs)
        if self._pending and type(result) is Tensor and not schema_of(op).aliases:
            with deferral.lock:
                self._limit_memory(result.numel() * result.itemsize * result.is_cuda)
        return result

    def repeat_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        device = current_device()
        found = None if tables.obstacle() else ops.find(op, args, kwargs, device, is_checked=False)
        return self._defer_op(found, device) if isinstance(found, ops.Found) else NotImplemented

    def _defer_op(self, found: Any, device: int) -> Any:
        with deferral.lock:
            result = found.defer(self._pending_on(device, raw_stream(device)), caller())
            self._limit_memory()
        return result

    def interrupt(self, cause: str, tensor: Tensor | None) -> None:
        try:
            if tensor is None or not _is_plain(tensor) or self._conflicts_with_storage(tensor):
                self.flush(f"{cause} at {place_text(caller())}")
        except BaseException as error:
            self._error = error

    def _must_precede(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the work that is waiting has to run before the op.

        That includes an op that makes the host wait, since anything may count on that afterwards.
        """
        schema = schema_of(op)
        if not schema.touches_data or not schema.trusted:
            return schema.touches_data
        on_host = on_gpu = False
        for name, given in (*zip(schema.arguments, args, strict=False), *kwargs.items()):
            for value in given if isinstance(given, list | tuple) else [given]:
                if isinstance(value, torch.device):
                    on_gpu |= value.type != "cpu"
                    on_host |= value.type == "cpu"
                elif not isinstance(value, Tensor):
                    continue
                elif not _is_plain(value):
                    return True
                elif not value.is_cuda:  # a copy waits, but a 0-d operand is only a number
                    on_host |= value.dim() > 0 or "copy" in schema.name
                else:
                    on_gpu, writes = True, name in schema.written
                    if name in schema.resized and self._conflicts_with_storage(value):
                        return True
                    if self._overlaps(value.data_ptr(), extent_bytes(value), writes):
                        return True
        return on_gpu and (on_host or schema.waits)

    def _conflicts_with_storage(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return self._overlaps(storage.data_ptr(), storage.nbytes(), True)

    def _overlaps(self, begin: int, size_bytes: int, writes: bool) -> bool:
        pending = self._pending
        return pending is not None and pending.conflicts_with(
            begin, begin + size_bytes, writes=writes
        )

    def _limit_memory(self, new_bytes: int = 0) -> None:
        if self._pending:
            self._pending.allocated_bytes += new_bytes
            if self._pending.allocated_bytes > self._gpu.memory_bytes // _MEMORY_SHARE:
                self.flush(f"new tensors took 1/{_MEMORY_SHARE} of the GPU's memory")

    def _start_the_gpu(self) -> None:
        """It would idle while the host goes on. A `foreach` launches all its items or none."""
        if self.item is None and not torch.cuda.is_current_stream_capturing():
            self.flush("enough work to keep the GPU busy while the host goes on")
            self._enough_bytes *= 2  # that work hides as much more

    def _pending_on(self, device: int, stream: int) -> Pending:
        """Work is only fused with that of the same stream."""
        place = device, stream
        if self._pending and (place != self._place or scopes != self._scopes):
            self.flush("a change of stream" if place != self._place else "the edge of a check")
        if not self._pending:
            self._raise_error()
            self._place, self._stream = place, _stream_at(device, stream)
            self._scopes, key = scopes.copy(), tables.compilation_key(device)
            self._gpu = _gpu_of(key)
            deferral.set_holder(self)
            self._pending = Pending()
            self._journal = shortcuts.journal_of(self._pending, key, self._enough_bytes)
        return self._pending

    def flush(self, reason: str) -> None:
        with deferral.lock:
            deferral.close_journal()
            try:
                if self._pending and self._pending.entries:
                    self._journal.context[0].run(self._submit, self._pending)
                    self._interruption = f"comes after {reason}"
            finally:
                self.discard()
        self._raise_error()

    def discard(self) -> None:
        with deferral.lock:
            if self._pending:
                self._pending = None
                del self._journal  # which holds the storages too
                deferral.set_holder(None)

    def _submit(self, pending: Pending) -> None:
        device = current_device()
        is_there = (device, raw_stream(device)) == self._place
        with contextlib.nullcontext() if is_there else torch.cuda.stream(self._stream):
            schedule = schedule_of(pending, self._place[0], self._gpu, self._interruption)
            for action in schedule.actions:
                action(pending)
        self._made += schedule.made
        self.batches += schedule.batches

    def _raise_error(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error


@functools.cache
def _only_passes(op: Any) -> bool:
    """Whether it neither touches memory nor takes any, as a view or a profiler's label."""
    schema = schema_of(op)
    return not schema.touches_data and (schema.aliases or schema.name.startswith("profiler::"))


def _is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own, and no more than that."""
    is_strided = type(tensor) in PLAIN and tensor.layout == torch.strided
    return is_strided and not tensor.is_nested


@functools.cache
def _gpu_of(key: tuple[int, object]) -> Gpu:
    return gpu_from_properties(torch.cuda.get_device_properties(key[0]))


@functools.lru_cache(maxsize=256)
def _stream_at(device: int, handle: int) -> torch.cuda.Stream:
    """The current one, which has this handle. Torch takes long to make its object."""
    return torch.cuda.current_stream(device)
