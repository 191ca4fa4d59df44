"""Reads a list of tensors in native code, since the host is the bottleneck of small launches."""

import ctypes
import functools
import operator
from array import array
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int64, c_void_p, py_object
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.launch import extent
from tilewright.support.native import load_built

_KEY, _KEYS = torch._C.DispatchKey, torch._C.DispatchKeySet
PLAIN = (torch.Tensor, torch.nn.Parameter)
# In the order of `Interfaces` in layouts.cpp.
_QUERIES = "layout dtype device_type device_index dim data_ptr sizes strides".split()  # noqa: SIM905
_NEGATIVE, _ORDINARY = (
    functools.reduce(operator.or_, (_KEYS(getattr(_KEY, name)).raw_repr() for name in names))
    for names in (["Negative"], ["CUDA", "AutogradCUDA", "ADInplaceOrView", "AutocastCUDA"])
)
_IMPL_WORDS = 23  # of torch's `TensorImpl`
_CPU_DOUBLE, _KIND_BITS = 0x1FF000007, (1 << 40) - 1  # its dtype and its optional device
_SIGNATURES = {
    "tw_read_layouts": (py_object, c_void_p, py_object),
    "tw_pairs_meet": (c_int64, c_char_p, c_char_p, c_char_p, c_char_p, c_int64),
    "tw_follow_tensors": (c_int64, c_void_p, c_void_p, c_void_p, py_object),
    "tw_are_same": (c_int64, c_void_p, py_object, py_object),
    "tw_meets_span": (c_int64, c_int64, c_int64, c_void_p, c_void_p, c_void_p, c_int64),
    "tw_add_to_floats": (None, c_char_p, c_int64, c_float),
    "tw_overlaps": (py_object, c_void_p, c_void_p, c_int64),
    "tw_any_overlap": (c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_int64),
}


def extent_bytes(tensor: torch.Tensor) -> int:
    """From the first element to the end of the last."""
    if tensor.is_contiguous():  # as an empty one is
        return tensor.nbytes
    return extent(tensor.shape, tensor.stride()) * tensor.itemsize


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a range of memory, in any order of the dimensions."""
    if tensor.is_contiguous():
        return True
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).is_contiguous()


def have_same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and (
        a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())
    )


class Layouts(NamedTuple):
    """Of a list of tensors."""

    key: bytes  # differs wherever a dtype, a device, a shape or a stride does
    addresses: bytes  # a word for each
    dispatch_keys: int  # that any of them may have
    without_memory: int  # how many have no address

    @property
    def are_ordinary(self) -> bool:
        """Whether, under `no_grad`, the dispatcher would only find the kernel for the GPU."""
        return not self.dispatch_keys & ~_ORDINARY

    @property
    def may_be_negated(self) -> bool:
        return bool(self.dispatch_keys & _NEGATIVE)


def read_layouts(values: list[Any]) -> Layouts | None:
    """None unless all of `values` are plain, strided tensors."""
    found = _library().tw_read_layouts(_interfaces(), values)
    return found and tuple.__new__(Layouts, found)


def pairs_meet(begins: bytes, extents: bytes, other_begins: bytes, other_extents: bytes) -> bool:
    """Whether any span meets the other one with its index. Each argument has a word for each."""
    return _library().tw_pairs_meet(begins, extents, other_begins, other_extents, len(begins) // 8)


def add_to_scalars(tensors: list[Any], number: float, source: int) -> bool:
    """In place, if each is a plain 0-d float32 on the CPU, and none lies at `source`."""
    read = read_layouts(tensors)
    if not read or read.without_memory or read.may_be_negated:
        return False
    if array("q", [source]).tobytes() in read.addresses:
        return False
    first = tensors[0]
    is_scalar = first.is_cpu and first.dtype is torch.float32 and not first.dim()
    if not is_scalar or read.key != read.key[:16] * len(tensors):  # a dtype and device, and a rank
        return False
    _library().tw_add_to_floats(read.addresses, len(tensors), number)
    torch.autograd.graph.increment_version(tensors)
    return True


def tensor_follower(layouts: bytes, addresses: np.ndarray) -> Callable[[list[Any]], int]:
    """A function that writes into `addresses` those of a list, which must be as long.

    It returns whether any changed, or -1 if a layout or an alignment differs.
    """
    return _bound("tw_follow_tensors", _interfaces(), addresses, np.frombuffer(layouts, np.int64))


def sameness_test(values: list[Any]) -> Callable[[list[Any]], int]:
    """A function that tells whether a list holds the very objects that `values` holds now."""
    return _bound("tw_are_same", _interfaces(), list(values))


def overlap_test(
    begins: np.ndarray, extents: np.ndarray, other_begins: np.ndarray, other_ends: np.ndarray
) -> Callable[[], int]:
    """A function that tells whether a span, where it then begins, meets any of the others."""
    order = other_begins.argsort()
    others = other_begins[order], np.maximum.accumulate(np.append(0, other_ends[order])), len(order)
    return _bound("tw_any_overlap", begins, extents, len(begins), *others)


def meets_span(
    begin: int, end: int, begins: "array[int]", extents: "array[int]", wanted: "array[int] | None"
) -> bool:
    """Whether a range meets one of the spans, or one of those that a byte of `wanted` marks."""
    places = begins.buffer_info()[0], extents.buffer_info()[0], wanted and wanted.buffer_info()[0]
    return bool(begins) and bool(_library().tw_meets_span(begin, end, *places, len(begins)))


def overlaps_of(begins: "array[int]", extents: "array[int]") -> tuple[int, bytes]:
    """A digest and its bytes, which are the same wherever spans overlap, and are aligned, alike."""
    return _library().tw_overlaps(begins.buffer_info()[0], *extents.buffer_info())


def _bound(name: str, *arguments: Any) -> Callable[..., int]:
    passed = (a.ctypes.data_as(c_void_p) if isinstance(a, np.ndarray) else a for a in arguments)
    return functools.partial(getattr(_library(), name), *passed)  # each pointer keeps its array


@functools.cache
def _library() -> ctypes.PyDLL:
    return load_built(ctypes.PyDLL, "compat/fast/liblayouts.so", _SIGNATURES)


@functools.cache
def shims() -> ctypes.CDLL:
    """Has torch's stable C interface."""
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))


@functools.cache
def _interfaces() -> c_void_p:
    names = "layout_strided", *(f"get_{query}" for query in _QUERIES)
    queries = [ctypes.cast(getattr(shims(), f"aoti_torch_{n}"), c_void_p).value for n in names]
    sample = torch.from_numpy(np.zeros((101, 103, 107)))
    held = _words(id(sample), type(sample).__basicsize__ // 8)
    length_at = object.__basicsize__ // 8  # a list's items follow its length
    places = held.index(id(type(sample))), length_at, length_at + 1, held.index(sample._cdata)
    words = *places, *_fields_of(sample), *map(id, PLAIN), *queries
    return np.array(words, np.int64).ctypes.data_as(c_void_p)


def _fields_of(sample: torch.Tensor) -> tuple[int, ...]:
    """Where torch keeps sizes, strides, kind, keys and storage; zeros if that is not known."""
    words = _words(sample._cdata, _IMPL_WORDS)

    def place(*wanted: int, mask: int = -1) -> int:
        masked = [word & mask for word in words]
        return next((at for at in range(len(words)) if (*masked[at:],)[: len(wanted)] == wanted), 0)

    found = (
        place(sample.dim(), *sample.shape),
        place(*sample.stride()),
        place(_CPU_DOUBLE, mask=_KIND_BITS),
        place(torch._C._dispatch_keys(sample).raw_repr()),
        place(sample.untyped_storage()._cdata),
    )
    return (found[0] + 1, *found[1:]) if all(found) else (0,) * len(found)


def _words(address: int, count: int) -> list[int]:
    return list((c_int64 * count).from_address(address))
