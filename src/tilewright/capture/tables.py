"""Puts tables of numbers and addresses on the GPU."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from tilewright.capture import virtual_gpu
from tilewright.capture.launch import Pointer
from tilewright.capture.scope import scopes

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

# Nothing tells when a CUDA graph is destroyed, so its tables stay for the life of the process.
_in_graphs: dict[tuple[int, str, bytes], torch.Tensor] = {}


def obstacle() -> str | None:
    """Why a kernel cannot now take its arguments from a table."""
    if scopes and not virtual_gpu.installed():
        return "it is checked on copies of a real GPU's tensors"
    if torch.version.hip and torch.cuda.is_current_stream_capturing():
        return "it is captured in a HIP graph"
    return None


def compilation_key(device: int) -> tuple[int, object]:
    """Differs wherever the same IR would be compiled to another kernel."""
    return device, (scopes[-1].gpu.name, scopes[-1].shared_memory) if scopes else None


def launches_are_inspected() -> bool:
    return bool(scopes)


def upload(table: np.ndarray, device: int) -> torch.Tensor:
    """A copy for launches on the current stream. The host does not wait, except in a capture."""
    if virtual_gpu.installed():
        return torch.from_numpy(table.copy()).to("cuda")
    if not torch.cuda.is_current_stream_capturing():
        return torch.from_numpy(table).pin_memory().to(device, non_blocking=True)
    # Made outside the graph, so that a replay has nothing to copy.
    key = device, table.dtype.name, table.tobytes()
    if key not in _in_graphs:
        with _beside_a_capture(), torch.cuda.stream(torch.cuda.Stream(device, priority=-1)):
            _in_graphs[key] = torch.from_numpy(table).to(device)
    return _in_graphs[key]


@contextlib.contextmanager
def _beside_a_capture() -> Iterator[None]:
    """Lets this thread wait for another stream, which a capture forbids by default."""
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def describe(table: torch.Tensor, entries: Iterable[tuple[int, Pointer]]) -> None:
    """Says which tensor each address in an int64 table stands for, for those who inspect it."""
    table.tilewright_entries = tuple(entries)
