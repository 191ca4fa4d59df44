"""The block under which one thread's launches and torch ops go to a listener, to run later."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
import triton
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner

from tilewright.capture.compiled import CapturedKernel
from tilewright.capture.launcher import Launcher
from tilewright.capture.patching import replaced
from tilewright.capture.specialization import Specialization, specialization_of, specialize
from tilewright.capture.streams import current_device, raw_stream

F = TypeVar("F", bound=Callable[..., Any])
Grid = tuple[int, int, int]
Run = Callable[[Sequence[Any]], object]  # makes a launch as it was, given its arguments

_NUMBERS = frozenset({int, float, bool})


class Listener(Protocol):
    def launch(self, kernel: Specialization, grid: Grid, values: Sequence[Any], run: Run) -> None:
        """Takes over a launch. `values` has one entry for each of the function's parameters."""

    def torch_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Gives the op's result."""

    def settle(self, reason: str) -> None:
        """Must submit all that has been put off."""


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()
_lock = threading.Lock()
_patches = contextlib.ExitStack()
_open_blocks = 0


def listener() -> Listener | None:
    return _thread.listener


@contextlib.contextmanager
def deferring(new: Listener) -> Iterator[None]:
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _install()
        _open_blocks += 1
    outer, _thread.listener = _thread.listener, new
    try:
        # Otherwise backward would launch from another thread, unheard.
        with torch.autograd.set_multithreading_enabled(False), HeardOps(_to_listener):
            yield
    finally:
        _thread.listener = outer
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _patches.close()


def unheard(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with its launches and ops running as they come."""
    outer, _thread.listener = _thread.listener, None
    try:
        return function(*args, **kwargs)
    finally:
        _thread.listener = outer


def never_traced(function: F) -> F:
    """Keeps `torch.compile` out of a function and its callees, without importing Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class HeardOps(TorchDispatchMode):
    """Under this, `hear(op, args, kwargs)` gives the result of each ATen op."""

    def __init__(self, hear: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._hear = hear

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import Dynamo, which takes a second

    @never_traced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._hear(op, args, kwargs or {})


def _to_listener(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _thread.listener is None:
        return op(*args, **kwargs)
    return unheard(_thread.listener.torch_op, op, args, kwargs)


def _install() -> None:
    cuda = torch.cuda
    observers = (
        ("a launch that cannot be inspected", (CudaLauncher, Launcher), ("__call__",)),
        ("autotuning", (Autotuner,), ("_bench",)),
        ("a synchronisation", (cuda, cuda.Stream, torch.accelerator), ("synchronize",)),
        ("a query of the stream", (cuda.Stream,), ("query",)),
        ("an event", (cuda.Event,), ("record",)),
        ("a CUDA graph", (cuda.CUDAGraph,), ("capture_begin", "capture_end", "replay")),
        ("the resizing of a storage", (torch.UntypedStorage,), ("resize_",)),
        ("a tensor that is printed or shared", (torch.Tensor,), ("__repr__", "__dlpack__")),
    )
    patches: list[tuple[Any, str, Any]] = [
        (owner, name, _after_settling(getattr(owner, name), reason))
        for reason, owners, names in observers
        for owner in owners
        for name in names
    ]
    patches.append((triton.JITFunction, "run", _heard_function(triton.JITFunction.run)))
    patches += ((kind, "run", _heard_kernel(kind.run)) for kind in (CompiledKernel, CapturedKernel))
    for patch in patches:
        _patches.enter_context(replaced(*patch))


def _after_settling(original: Callable[..., Any], reason: str) -> Callable[..., Any]:
    def settle_and_call(*args: Any, **kwargs: Any) -> Any:
        if _thread.listener is not None:
            unheard(_thread.listener.settle, reason)
        return unheard(original, *args, **kwargs)

    return settle_and_call


def _heard_function(original: Callable[..., Any]) -> Callable[..., Any]:
    @never_traced
    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        hearing = None if warmup else _thread.listener
        if hearing and _any_on_cpu((*args, *kwargs.values())):
            args = tuple(map(as_scalar, args))
            kwargs = {name: as_scalar(value) for name, value in kwargs.items()}
        found = hearing and specialize(function, args, kwargs, current_device())
        if not hearing or not found:
            return original(function, *args, grid=grid, warmup=warmup, **kwargs)
        kernel, arguments = found
        sizes = full_grid(grid(arguments) if callable(grid) else grid)

        def again(values: Sequence[Any], warmup: bool = False) -> Any:
            named = dict(zip(arguments, values, strict=True))
            return original(function, grid=sizes, warmup=warmup, **kwargs | named)

        values = tuple(arguments.values())
        unheard(hearing.launch, kernel, sizes, values, again)
        return _KernelOnDemand(functools.partial(again, values, warmup=True))

    return run


def _heard_kernel(original: Any) -> property:
    def launcher_of(compiled: Any) -> Any:
        launcher = original.__get__(compiled)
        hearing = _thread.listener
        kernel = hearing and specialization_of(compiled)
        if not hearing or not kernel:
            return launcher

        def launch(x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
            if (stream or 0) != raw_stream(current_device()):
                return launcher(x, y, z, stream, *rest)
            handles, values = rest[:5], rest[5:]
            unheard(
                hearing.launch,
                *(kernel, full_grid((x, y, z)), values),
                lambda given: launcher(x, y, z, stream, *handles, *given),
            )

        return launch

    return property(launcher_of)


def _any_on_cpu(values: Sequence[Any]) -> bool:
    for value in values:  # noqa: SIM110 (a generator takes twice as long)
        if type(value) not in _NUMBERS and getattr(value, "is_cpu", False):
            return True
    return False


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
    try:
        x, y, z = map(operator.index, (*sizes, 1, 1)[:3])
    except (TypeError, ValueError):
        raise TypeError(f"a grid is one, two or three integers, not {sizes!r}") from None
    return x, y, z


class _KernelOnDemand:
    """What a launch returns: its `CompiledKernel`, which is compiled only if anyone looks."""

    def __init__(self, compile_kernel: Callable[[], Any]) -> None:
        self._compile = compile_kernel

    @functools.cached_property
    def _kernel(self) -> Any:
        kernel = self._compile()
        kernel._init_handles()
        return kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __getitem__(self, grid: Grid) -> Any:
        return self._kernel[grid]
