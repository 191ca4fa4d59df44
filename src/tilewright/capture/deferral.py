"""The block under which one thread's launches and torch ops go to a queue, to run later.

At most one queue in the process holds deferred work. Whatever might observe that work, on any
thread, has it submitted first: see interposition.py.
"""

import contextlib
import ctypes
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import triton

from tilewright.capture.scope import scopes
from tilewright.compat import hooks, virtual_gpu
from tilewright.compat.callers import caller, remembering_caller, users_direct_call
from tilewright.compat.fast import interposition
from tilewright.compat.fast.arguments import (
    Direct,
    Journal,
    Opening,
    Shortcut,
    direct_launch,
    step_count,
)
from tilewright.compat.seam import Handler, Hook, Rank, handling
from tilewright.compat.torch import foreach
from tilewright.compat.torch.dispatch import (
    ITEM,
    backward_pass,
    intercepting_all_ops,
    without_modes,
)
from tilewright.compat.torch.dynamo import never_traced
from tilewright.compat.torch.schemas import run_op
from tilewright.compat.torch.streams import current_device, place_queries, raw_stream
from tilewright.compat.triton.compiled import KernelOnDemand
from tilewright.compat.triton.kernels import is_plain_function, kernel_of_compiled
from tilewright.compat.triton.specialization import specialize
from tilewright.ir.location import Frame
from tilewright.launch import Grid, Launch
from tilewright.support.patching import Shared

Run = Callable[[Sequence[Any]], object]  # makes a launch as it was, given its arguments
# A function, its caller, Triton's `debug`, and the `args` and `kwargs` of `function[grid](...)`.
Call = tuple[Any, Frame, object, tuple[Any, ...], dict[str, Any]]


class Queue(Protocol):
    def launch(self, launch: Launch[Any], run: Run, call: Call | None) -> None:
        """Takes over a launch, whose arguments are the script's own values.

        It has no `call` if its kernel had been compiled.
        """

    def repeat(self, call: Call, grid: Any, device: int) -> Shortcut | None:
        """Takes over a launch if it is like an earlier one. With None for a grid, it only looks."""

    def torch_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Gives the op's result."""

    def repeat_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The same, of one that torch has not looked at, or else `NotImplemented`."""

    def flush(self, reason: str) -> None:
        """Must submit all that has been deferred."""

    def interrupt(self, cause: str, tensor: torch.Tensor | None) -> None:
        """The same, on any thread and without raising. Not needed if no work touches `tensor`."""


@dataclass(slots=True)
class _Thread:
    ident: int = field(default_factory=threading.get_ident)
    queue: Queue | None = None
    backward_pass: int = -1  # in which the queue's block began
    in_queue: ctypes.c_bool = field(default_factory=ctypes.c_bool)  # native code reads it


class _Threads(threading.local):
    def __init__(self) -> None:
        self.own = _Thread()  # whose attributes are quicker to reach


_RUNTIME = triton.knobs.runtime

_threads = _Threads()
_caller = remembering_caller()
_holder: tuple[Queue, _Thread] | None = None

lock = threading.RLock()  # a queue holds it while it defers, inspects or submits its work


def current_queue() -> Queue | None:
    """None in a backward pass: autograd orders streams and calls C++ without a sign of either."""
    thread = _threads.own
    return thread.queue if thread.queue and backward_pass() == thread.backward_pass else None


@contextlib.contextmanager
def deferring(new: Queue, *, interposed: bool = True) -> Iterator[None]:
    """Native calls need not be `interposed` if the block runs none of the user's own code."""
    thread = _threads.own
    outer = thread.queue, thread.backward_pass, thread.in_queue.value
    handlers = _ON_VIRTUAL_GPU if virtual_gpu.installed() else _HANDLERS
    with handling(Rank.DEFER, handlers), _interposition if interposed else contextlib.nullcontext():
        thread.queue, thread.backward_pass = new, backward_pass()
        thread.in_queue.value, _direct.open[0] = False, None
        try:
            with intercepting_all_ops(_to_queue):
                yield
        finally:
            try:
                # After an exception too, since what came before it would have run.
                undeferred(new.flush, "the end of the function")
            finally:
                thread.queue, thread.backward_pass, thread.in_queue.value = outer


def in_queue() -> ctypes.c_bool:
    """This thread's flag. While it is set, the thread's native calls submit no work."""
    return _threads.own.in_queue


def set_holder(new: Queue | None) -> None:
    """Says which queue has deferred work, under `lock`. Another's work is submitted first."""
    global _holder
    _direct.open[0] = None
    if new:
        _take_over("another fused function", None)
        interposition.cover_new_libraries()
    thread = _threads.own
    _holder = (new, thread) if new else None
    interposition.set_deferring_thread(thread.ident if new else 0, thread.in_queue)


@never_traced
def interrupt(cause: str, tensor: torch.Tensor | None = None) -> None:
    """Has any thread's deferred work submitted, unless it is known not to touch `tensor`."""
    thread = _threads.own
    if _holder and not (thread.in_queue and interposition.deferring_thread() == thread.ident):
        undeferred(_take_over, cause, tensor)


def _take_over(cause: str, tensor: torch.Tensor | None) -> None:
    with lock:
        if not _holder:
            return
        (holder, owner), here, _direct.open[0] = _holder, _threads.own, None
        # So that the calls which submit the work are not reported in turn.
        interposition.set_deferring_thread(here.ident, here.in_queue)
        with without_modes():
            holder.interrupt(cause if owner is here else f"{cause} on another thread", tensor)
        if _holder:
            interposition.set_deferring_thread(owner.ident, owner.in_queue)


# A child could not submit the work, and would try to at its first op.
os.register_at_fork(before=lambda: interrupt("a fork"))


def undeferred(function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls `function` with its launches and ops running as they come."""
    thread = _threads.own
    outer, flag = thread.queue, thread.in_queue
    was_set, flag.value, thread.queue = flag.value, True, None
    try:
        return function(*args)
    finally:
        thread.queue, flag.value = outer, was_set


def _to_queue(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op is ITEM and type(args[0]) is torch.Tensor and args[0].is_cpu:
        return undeferred(args[0].item)
    if (queue := current_queue()) is None:
        return run_op(op, args, kwargs)
    return undeferred(queue.torch_op, op, args, kwargs)


@never_traced
def _take_foreach(function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
    queue, named = current_queue(), kwargs or {}
    if queue and (op := undeferred(foreach.op_of, function, args, named)):
        return undeferred(queue.repeat_op, op, args, named)
    return NotImplemented


@never_traced
def _step_count(inner: Any, count: Any) -> Any:
    """Torch's optimizers read two a tensor, which through a dispatch mode is slow."""
    return step_count(count)


def _after_flush(cause: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    interrupt(cause)
    return undeferred(functools.partial(inner, *args, **kwargs))


@never_traced
def _defer_launch(
    inner: Any, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    thread = _threads.own
    if warmup or not (queue := thread.queue) or backward_pass() != thread.backward_pass:
        return inner(function, *args, grid=grid, warmup=warmup, **kwargs)
    call, device = (function, _caller(), _RUNTIME.debug, args, kwargs), current_device()
    # A grid may read a tensor, so it is evaluated while that would have the work submitted.
    if callable(grid) and (known := queue.repeat(call, None, device)):
        named = dict(zip(known.names, (*args, *kwargs.values(), *known.defaults), strict=True))
        grid = full_grid(grid({name: named[name] for name in function.arg_names}))
    if type(grid) is not tuple or not queue.repeat(call, grid, device):
        scalars = {name: as_scalar(value) for name, value in kwargs.items()}
        args, kwargs = tuple(map(as_scalar, args)), scalars
        if not (found := undeferred(specialize, function, args, kwargs, device, bool(scopes))):
            return inner(function, *args, grid=grid, warmup=warmup, **kwargs)
        kernel, values = found
        if callable(grid):
            grid = grid(dict(zip(function.arg_names, values, strict=True)))
        launch = Launch(kernel, full_grid(grid), values, call[1], device, raw_stream(device))
        run = functools.partial(_launch_by_triton, inner, function, launch.grid, kwargs)
        undeferred(queue.launch, launch, run, call)
    return KernelOnDemand(_compile, inner, function, args, kwargs)


def _with_grid(function: Any, grid: Any) -> Any:
    """Stands for `function[grid]`."""
    if type(grid) is tuple:
        return functools.partial(_launch_directly, function, grid)
    return triton.KernelInterface.__getitem__(function, grid)


@never_traced
def _launch_by_hooks(function: Any, grid: Any, args: Any, kwargs: Any = None) -> Any:
    if _threads.own.queue and (frame := users_direct_call()):
        _direct.note_caller(frame, caller())
    return function.run(*args, grid=grid, warmup=False, **kwargs or {})


def _compiled(function: Any, grid: Any, args: Any, kwargs: Any = None) -> Any:
    return undeferred(lambda: function.run(*args, grid=None, warmup=True, **kwargs or {}))


_direct = Direct(
    [None], {}, _RUNTIME, functools.partial(KernelOnDemand, _compiled), _launch_by_hooks
)
_launch_directly = direct_launch(_direct)


def open_journal(journal: Journal, device: int, stream: int) -> None:
    """Under `lock`, in a launch's handler: native code may record those that follow by itself."""
    if _direct.open[0] is None:
        run, handlers = hooks.JIT_RUN.outermost()
        probes = backward_pass, handlers, scopes.__len__, *place_queries(device)
        answers = backward_pass(), handlers(), len(scopes), device, stream
        pairs = zip(probes, answers, strict=True)
        _direct.open[0] = Opening(journal, run, tuple(itertools.chain.from_iterable(pairs)))


def close_journal() -> None:
    _direct.open[0] = None


def _launch_by_triton(
    inner: Any, function: Any, grid: Grid, kwargs: dict[str, Any], values: Sequence[Any]
) -> None:
    named = kwargs | dict(zip(function.arg_names, values, strict=True))
    undeferred(lambda: inner(function, grid=grid, warmup=False, **named))


def _compile(inner: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return undeferred(lambda: inner(function, *args, grid=None, warmup=True, **kwargs))


def _deferring_launcher(inner: Any, compiled: Any) -> Any:
    launcher, queue = inner(compiled), current_queue()
    if not queue or not is_plain_function(getattr(compiled.src, "fn", None)):
        return launcher

    def defer(x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
        if (stream or 0) != raw_stream(device := current_device()):
            interrupt("a launch on another stream")
            return launcher(x, y, z, stream, *rest)
        kernel, handles, values = kernel_of_compiled(compiled), rest[:5], rest[5:]
        launch = Launch(kernel, full_grid((x, y, z)), values, caller(), device, stream or 0)
        undeferred(
            queue.launch, launch, lambda given: launcher(x, y, z, stream, *handles, *given), None
        )

    return defer


_uninspected = functools.partial(_after_flush, "a launch that cannot be inspected")
_HANDLERS: dict[Hook, Handler] = {
    hooks.JIT_RUN: _defer_launch,
    hooks.KERNEL_LAUNCHER: _deferring_launcher,
    hooks.GPU_LAUNCH: _uninspected,
    hooks.CAPTURED_LAUNCH: _uninspected,
    hooks.OPTIMIZER_STEP_COUNT: _step_count,
    hooks.TUNER_TRIAL: functools.partial(_after_flush, "autotuning"),
}
# The virtual GPU's is a Python function, which the interposition does not see.
_ON_VIRTUAL_GPU = _HANDLERS | {
    hooks.SYNCHRONIZE: functools.partial(_after_flush, "a synchronisation")
}


@contextlib.contextmanager
def _around_users_code() -> Iterator[None]:
    with (
        interposition.observing(interrupt),
        hooks.ADAM_STEP_COUNT.set_to(step_count),
        hooks.JIT_WITH_GRID.set_to(_with_grid),
    ):
        _offer_foreach()
        yield


@functools.cache
def _offer_foreach() -> None:
    interposition.offer_calls(foreach.functions(), _take_foreach)


_interposition = Shared(_around_users_code)


def as_scalar(value: Any) -> Any:
    """A tensor on the CPU that has no dimensions counts as its number."""
    if (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and not value.dim()
        and not value.is_pinned()
    ):
        return value.item()
    return value


def full_grid(sizes: Sequence[Any]) -> Grid:
    if type(sizes) is tuple and len(sizes) == 1 and type(sizes[0]) is int:  # as most are
        return sizes[0], 1, 1
    try:
        x, y, z = map(operator.index, (*sizes, 1, 1)[:3])
    except (TypeError, ValueError):
        raise TypeError(f"a grid is one, two or three integers, not {sizes!r}") from None
    return x, y, z
