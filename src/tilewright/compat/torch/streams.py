"""The current GPU and stream, in a tenth of the time that torch's public functions take."""

import functools
from collections.abc import Callable

import torch


def current_device() -> int:
    return torch._C._cuda_getDevice() if torch.cuda._initialized else torch.cuda.current_device()


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def place_queries(device: int) -> tuple[Callable[[], int], Callable[[], int]]:
    """The two above with no Python in between, once CUDA has started."""
    return torch._C._cuda_getDevice, functools.partial(torch._C._cuda_getCurrentRawStream, device)
