"""The few calls of NVIDIA's driver for which torch has no quick equal."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p
from typing import Any

import torch

from tilewright.compat.fast.tensors import address_of
from tilewright.support.errors import UnsupportedError

# The driver puts up to this much into the stream itself. For more, it waits for the stream.
INLINE_BYTES = 1 << 16
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_DEVICE_POINTER = 3  # CU_POINTER_ATTRIBUTE_DEVICE_POINTER


def copy_to_gpu(target: int, source: int, size_bytes: int, stream: int) -> bool:
    """In the stream's order, with no wait; `source` is free again at once. False on any failure."""
    copy = _driver().cuMemcpyHtoDAsync_v2
    return not any(
        copy(target + at, source + at, min(INLINE_BYTES, size_bytes - at), stream)
        for at in range(0, size_bytes, INLINE_BYTES)
    )


@contextlib.contextmanager
def beside_a_capture() -> Iterator[None]:
    """Lets this thread wait for another stream, which a capture forbids by default."""
    exchange, mode = _driver().cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def launch_address() -> int:
    """Of cuLaunchKernel, for native code to call."""
    return address_of(_driver().cuLaunchKernel)


def shape_of(compiled: Any) -> tuple[int, int]:
    """The threads and the shared bytes that cuLaunchKernel is to be given for Triton's kernel."""
    return 32 * compiled.metadata.num_warps, compiled.metadata.shared


def device_address(tensor: torch.Tensor) -> int:
    """The one that a kernel must use, which for pinned memory need not be the host's."""
    address, query = ctypes.c_int64(tensor.data_ptr()), _driver().cuPointerGetAttribute
    if not tensor.is_cuda and (error := query(ctypes.byref(address), _DEVICE_POINTER, address)):
        raise UnsupportedError(f"the GPU cannot write to pinned memory (error {error})")
    return address.value


@functools.cache
def _driver() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuMemcpyHtoDAsync_v2.argtypes = c_void_p, c_void_p, c_size_t, c_void_p
    return library
