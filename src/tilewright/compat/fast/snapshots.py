"""Notes a launch's tensors, and starts their snapshot, in one native call. None is kept alive."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_int64, c_uint, c_void_p
from typing import Any, NamedTuple

import torch
import triton

from tilewright.compat.fast import driver_calls, layouts
from tilewright.compat.fast.tensors import address_of, builtin, words_of
from tilewright.support.errors import UnsupportedError

# How a note starts if its snapshot was not taken. It is empty if a value is no strided tensor.
TOO_LARGE, ELSEWHERE = struct.pack("q", 1), struct.pack("q", 2)
UNFINISHED = frozenset({b"", TOO_LARGE, ELSEWHERE})

_FIRST_STAMP = 1 << 32
_HEAD_WORDS, _KERNEL_PARAMETERS = 7, 15
_LAUNCH = ctypes.CFUNCTYPE(
    c_int, c_void_p, *[c_uint] * 7, c_int64, POINTER(POINTER(c_int64)), c_void_p
)

Noter = Callable[..., bytes]  # of a stream, and then the tensors


class View(NamedTuple):
    address: int
    span_bytes: int  # from its first element to the end of its last, or of its storage
    offset_bytes: int  # in its storage
    storage_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def ring_words(kernel: Any, buffers: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    """A `Ring` of snapshots.cpp, on the device of the last of the `buffers`.

    `kernel` is compiled, or is a function of the programs, the stream and the kernel's arguments.
    """
    if callable(kernel):

        def simulate(function: int, programs: int, *rest: Any) -> int:
            *_, stream, values, _ = rest
            kernel(programs, stream, [values[at][0] for at in range(_KERNEL_PARAMETERS)])
            return 0

        held = _LAUNCH(simulate)
        words = [address_of(held), 0, 0, 0]
        addresses = [each.data_ptr() for each in buffers]
    else:
        kernel._init_handles()
        held = kernel
        words = [driver_calls.launch_address(), kernel.function, *driver_calls.shape_of(kernel)]
        addresses = list(map(driver_calls.device_address, buffers))
    device = buffers[-1].get_device()
    return words_of(*words, device, *addresses, *sizes, _FIRST_STAMP, 0, 0, held=held)


def noter(
    ring: Any, kept: Sequence[bool], in_graph: bool = False, reads_anywhere: bool = False
) -> Noter:
    flags, places = (ctypes.c_bool * len(kept))(*kept), ctypes.addressof
    settings = places(ring) if ring else 0, in_graph, reads_anywhere, places(flags)
    return builtin("tw_note_launch", *settings, held=(ring, flags))


def tensor_behind(value: Any) -> torch.Tensor:
    """Of whatever Triton takes as a pointer."""
    tensor = value.base if isinstance(value, triton.TensorWrapper) else value
    if isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor:
        raise UnsupportedError("it is given addresses that are not tensors")
    return torch.empty(0, device="cpu")


def snapshot_in(note: bytes) -> tuple[int, int] | None:
    """Its stamp and its first chunk."""
    stamp, first = struct.unpack_from("2q", note)
    return (stamp, first) if stamp >= _FIRST_STAMP else None


def views_in(note: bytes, count: int) -> list[View]:
    words, views, at = array("q", note).tolist()[2:], [], count * _HEAD_WORDS
    for first in range(0, count * _HEAD_WORDS, _HEAD_WORDS):
        address, span, _, offset, size_bytes, code, dim = words[first : first + _HEAD_WORDS]
        axes, at = tuple(words[at : at + 2 * dim]), at + 2 * dim
        views.append(
            View(address, span, offset, size_bytes, _dtypes()[code], axes[::2], axes[1::2])
        )
    return views


@functools.cache
def _dtypes() -> dict[int, torch.dtype]:
    """By torch's number for each."""
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    names = {f"aoti_torch_dtype_{each}".replace("torch.", ""): each for each in dtypes}
    shims = layouts.shims()
    return {getattr(shims, name)(): each for name, each in names.items() if hasattr(shims, name)}
