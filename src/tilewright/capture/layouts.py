"""Reads a list of tensors in native code, since the host is the bottleneck of small launches."""

import ctypes
import functools
from array import array
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright.errors import SetupError

PLAIN = (torch.Tensor, torch.nn.Parameter)
_WORDS_PER_TENSOR, _SPARE_WORDS = 20, 128  # eight dimensions on average
# In the order of `Interfaces` in layouts.cpp.
_QUERIES = "layout dtype device_type device_index dim data_ptr sizes strides".split()  # noqa: SIM905
_ZERO = array("q", [0])


def read_layouts(values: list[Any]) -> tuple[bytes, "array[int]"] | None:
    """Bytes that differ wherever a dtype, a device, a shape or a stride does, and the addresses.

    None unless all of `values` are plain, strided tensors.
    """
    count = len(values)
    addresses, layouts = _ZERO * count, _ZERO * (count * _WORDS_PER_TENSOR + _SPARE_WORDS)
    used = _reader()(values, count, addresses.buffer_info()[0], *layouts.buffer_info())
    return None if used < 0 else (layouts[:used].tobytes(), addresses)


@functools.cache
def _reader() -> Any:
    path = Path(__file__).with_name("liblayouts.so")
    if not path.exists():
        raise SetupError("tilewright's native code is not built. Run `pip install .` again.")
    read = ctypes.PyDLL(str(path)).tw_read_layouts  # keeps the GIL
    read.argtypes = c_void_p, ctypes.py_object, c_int64, c_void_p, c_void_p, c_int64
    read.restype = c_int64
    shims = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    names = "layout_strided", *(f"get_{query}" for query in _QUERIES)
    list_item, *queries = (
        ctypes.cast(function, c_void_p).value
        for function in (
            ctypes.pythonapi.PyList_GetItem,
            *(getattr(shims, f"aoti_torch_{name}") for name in names),
        )
    )
    sample = torch.from_numpy(np.zeros(1))
    offsets = _offset_of(id(type(sample)), sample), _offset_of(sample._cdata, sample)
    words = list_item, *offsets, *map(id, PLAIN), *queries
    return functools.partial(read, (c_void_p * len(words))(*words))


def _offset_of(address: int, holder: object) -> int:
    """Where a Python object holds a pointer."""
    words = (c_int64 * (type(holder).__basicsize__ // 8)).from_address(id(holder))
    return 8 * list(words).index(address)
