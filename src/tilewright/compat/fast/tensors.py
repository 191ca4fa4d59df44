"""Makes built-in functions of the native code that reads tensors through tensors.h."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int64, c_void_p, py_object
from typing import Any

import numpy as np
import torch

from tilewright.compat.fast import layouts

_FASTCALL, _KEYWORDS = 0x80, 3  # METH_FASTCALL, and METH_VARARGS | METH_KEYWORDS
_QUERIES = "layout dtype device_type device_index dim data_ptr storage_offset storage_size"


def builtin(
    function: str, *settings: int, held: object = None, keywords: bool = False
) -> Callable[..., Any]:
    """A call through ctypes would take several times as long.

    Its `self` has the address of the `Interfaces`, and then the `settings`.
    """
    own = words_of(ctypes.addressof(_interfaces()), *settings, held=held)
    make = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)
    definition = ctypes.addressof(_definition(function, _KEYWORDS if keywords else _FASTCALL))
    return make(("PyCFunction_NewEx", ctypes.pythonapi))(definition, own, None)


def words_of(*values: int, held: object = None) -> Any:
    words = (c_int64 * len(values))(*values)
    vars(words)["held"] = held
    return words


def handle_word() -> int:
    """Which word of a tensor's Python object is its `at::Tensor`."""
    return int(_interfaces()[1])


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


@functools.cache
def _definition(function: str, flags: int) -> Any:
    """A PyMethodDef."""
    library, name = layouts._library(), ctypes.create_string_buffer(function.encode())
    library.tw_set_data_at(c_int64(layouts._words(id(name), 8).index(ctypes.addressof(name))))
    return words_of(ctypes.addressof(name), address_of(library[function]), flags, 0, held=name)


@functools.cache
def _interfaces() -> Any:
    """In the order of `Interfaces` in tensors.h."""
    with torch._C.DisableTorchFunction():  # the import may come under a mode, as in a proof
        address = (sample := torch.from_numpy(np.zeros(1)))._cdata
    held = layouts._words(id(sample), type(sample).__basicsize__ // 8)
    python = (
        "Type_IsSubtype Bytes_FromStringAndSize Long_AsVoidPtr Eval_SaveThread Eval_RestoreThread"
    )
    queries = (f"get_{name}" for name in (*_QUERIES.split(), "sizes", "strides"))
    functions = [getattr(ctypes.pythonapi, f"Py{name}") for name in python.split()]
    names = "layout_strided", "dtype_element_size", *queries
    functions += (getattr(layouts.shims(), f"aoti_torch_{name}") for name in names)
    places = held.index(id(type(sample))), held.index(address), id(torch.Tensor)
    return words_of(*places, *map(address_of, functions))
