"""Follows a list of tensors from call to call, in native code, since the host is the bottleneck."""

import ctypes
import functools
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright.errors import SetupError

PLAIN = (torch.Tensor, torch.nn.Parameter)
_FIXED_WORDS = 4
# In the order of `Interfaces` in layouts.cpp.
_QUERIES = "layout dtype device_type device_index dim data_ptr sizes strides".split()  # noqa: SIM905


class Lookalikes:
    """Stands for the dtypes, devices, shapes and strides of some plain, strided tensors."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._count = len(tensors)
        self._addresses = (c_int64 * len(tensors))()
        self._layouts = (c_int64 * sum(_FIXED_WORDS + 2 * each.dim() for each in tensors))()
        self._read = _reader()
        self._expected = self._layouts_of(tensors)

    def addresses(self, values: list[Any]) -> bytes | None:
        """As int64. None unless `values` are tensors just like those."""
        if len(values) != self._count or not self._expected:
            return None
        return bytes(self._addresses) if self._layouts_of(values) == self._expected else None

    def _layouts_of(self, values: list[Any]) -> bytes | None:
        capacity = len(self._layouts)
        used = self._read(values, self._count, self._addresses, self._layouts, capacity)
        return bytes(self._layouts) if used == capacity else None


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
