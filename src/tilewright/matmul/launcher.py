"""Launches a kernel again and again, without Triton looking at the arguments each time."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
import triton

from tilewright.capture import symbolic
from tilewright.errors import UsageError
from tilewright.hardware import Gpu, gpu_from_properties

_MAX_REMEMBERED = 4096
_RUNTIME = triton.knobs.runtime

Work = TypeVar("Work")


class Launcher:
    """A kernel with its grid and its last arguments. Calls must agree in dtypes and alignment."""

    def __init__(
        self, kernel: Any, gpu: Gpu, programs: int, fixed: tuple[Any, ...], **options: Any
    ) -> None:
        self._kernel, self._fixed = kernel, fixed
        self._options = {**options, "launch_pdl": True} if overlaps_launches(gpu) else options
        self._grid = programs, 1, 1
        # On AMD, Triton also specialises on the size of each storage, so it must see every call.
        self._reusable = gpu.vendor == "nvidia"
        self._compiled: Any = None

    def __call__(self, device: int, *tensors: Any) -> None:
        compiled = self._compiled
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, *tensors)
        elif compiled is None:
            if symbolic.active() or self._grid[0] > 0:
                compiled = self._kernel[self._grid](*tensors, *self._fixed, **self._options)
                self._compiled = compiled if self._reusable else None
        elif _has_launch_hooks():
            compiled[self._grid](*tensors, *self._fixed)
        else:
            # The call that `compiled[grid]` ends in, without the metadata that only hooks read.
            stream = triton.runtime.driver.active.get_current_stream(device)
            handles = stream, compiled.function, compiled.packed_metadata
            compiled.run(*self._grid, *handles, None, None, None, *tensors, *self._fixed)


def _has_launch_hooks() -> bool:
    """Each is a chain of calls, unless a profiler has put a function in its place."""
    enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def overlaps_launches(gpu: Gpu) -> bool:
    return gpu.vendor == "nvidia" and gpu.capability >= (9, 0)


def signature(tensor: torch.Tensor) -> Hashable:
    """Everything about a tensor that a check, a plan or a compiled kernel depends on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() % 16


def require_gpu(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cuda:
        raise UsageError(
            f"`{name}` is on {tensor.device}, but must be on a GPU. "
            "Without one, run the script with `tilewright check`"
        )


class Prepared(Generic[Work]):
    """Work that is ready to launch, by a key that holds the signatures of its tensors."""

    def __init__(self) -> None:
        self._work: dict[Hashable, Work] = {}

    def find(self, key: Hashable, device: int, prepare: Callable[[Gpu], Work]) -> Work:
        if symbolic.active():
            return prepare(symbolic.gpu())
        # A check swaps Triton's driver for its own, which may stand for another GPU each time.
        driver = triton.runtime.driver.active
        real = driver.__module__.startswith("triton.")
        key = key, driver, real or torch.cuda.get_device_properties(device).name
        found = self._work.get(key)
        if found is None:
            if len(self._work) >= _MAX_REMEMBERED:
                self._work.clear()
            gpu = gpu_from_properties(torch.cuda.get_device_properties(device))
            found = self._work[key] = prepare(gpu)
        return found
