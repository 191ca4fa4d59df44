"""Launches a kernel again and again, without Triton looking at the arguments each time."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
import triton

from tilewright.errors import UsageError
from tilewright.hardware import Gpu, gpu_from_properties

_MAX_REMEMBERED = 4096

Work = TypeVar("Work")


class Launcher:
    """A kernel with its grid and its last arguments. Calls must agree in dtypes and alignment."""

    def __init__(
        self, kernel: Any, gpu: Gpu, programs: int, fixed: tuple[Any, ...], **options: Any
    ) -> None:
        self.kernel, self.fixed = kernel, fixed
        self.options = {**options, "launch_pdl": True} if overlaps_launches(gpu) else options
        self._grid = programs, 1, 1
        # On AMD, Triton also specialises on the size of each storage, so it must see every call.
        self._reusable = gpu.vendor == "nvidia"
        self._run: Callable[..., None] | None = None

    def __call__(self, device: int, *tensors: Any) -> None:
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, *tensors)
        elif self._run is not None:
            stream = triton.runtime.driver.active.get_current_stream(device)
            self._run(*tensors, *self.fixed, stream=stream)
        elif self._grid[0] > 0:
            compiled = self.kernel[self._grid](*tensors, *self.fixed, **self.options)
            if self._reusable and compiled is not None:
                self._run = compiled[self._grid]


def overlaps_launches(gpu: Gpu) -> bool:
    return gpu.vendor == "nvidia" and gpu.capability >= (9, 0)


def signature(tensor: torch.Tensor) -> Hashable:
    """Everything about a tensor that a check, a plan or a compiled kernel depends on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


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
        properties = torch.cuda.get_device_properties(device)
        # A check swaps the driver, and may change which GPU it stands in for.
        key = key, triton.runtime.driver.active, properties.name
        found = self._work.get(key)
        if found is None:
            if len(self._work) >= _MAX_REMEMBERED:
                self._work.clear()
            found = self._work[key] = prepare(gpu_from_properties(properties))
        return found
