"""Follows one argument of a `foreach` from call to call, and keeps its words for the table.

`update` is false if the new values would change a launch in more than those words. `words` stays
the same object for as long as they do not change.
"""

import operator
from array import array
from typing import Any

import numpy as np
import triton
from torch import Tensor

from tilewright.capture.layouts import PLAIN, read_layouts
from tilewright.fuse.work import extent_bytes

_INT32 = np.iinfo(np.int32)
_IMMUTABLE = (int, float, str, type(None), triton.language.dtype, triton.JITFunction)


class Constants:
    def __init__(self, values: list[Any]) -> None:
        self._values = list(values)

    def update(self, values: list[Any]) -> bool:
        # `repr` tells apart what `==` would not: 1 and True, or 0.0 and -0.0.
        return _are_same(values, self._values) or (
            values == self._values and repr(values) == repr(self._values)
        )


class Floats:
    def __init__(self, values: list[Any]) -> None:
        self._bits = b""
        self.update(values)

    def update(self, values: list[Any]) -> bool:
        if set(map(type, values)) != {float}:
            return False
        if (bits := array("f", values).tobytes()) != self._bits:
            self._bits, self.words = bits, np.frombuffer(bits, np.int32)
        return True


class Integers:
    """They may change as far as Triton would not compile anew."""

    def __init__(self, values: list[Any]) -> None:
        self._values, self.words = list(values), np.array(values, np.int64)

    def update(self, values: list[Any]) -> bool:
        if _are_same(values, self._values):
            return True
        if set(map(type, values)) != {int} or not _fit_int32(values):
            return False
        if values != self._values:
            old, new = self.words, np.array(values, np.int64)
            if ((old == 1) != (new == 1)).any() or ((old % 16 == 0) != (new % 16 == 0)).any():
                return False
            self._values, self.words = list(values), new
        return True


class Tensors:
    def __init__(self, tensors: list[Tensor]) -> None:
        read = read_layouts(tensors)
        self._layouts, self._addresses = read if read else (b"", array("q"))
        self.words = np.array(list(map(Tensor.data_ptr, tensors)), np.int64)
        self._unaligned = _unaligned(self.words)
        self.extents = np.array(list(map(extent_bytes, tensors)), np.int64)

    def update(self, tensors: list[Any]) -> bool:
        read = read_layouts(tensors)
        if read is None or read[0] != self._layouts:
            return False
        if read[1] != self._addresses:
            words = np.frombuffer(read[1], np.int64)
            if _unaligned(words) != self._unaligned:
                return False
            self._addresses, self.words = read[1], words
        return True


Column = Constants | Floats | Integers | Tensors


def column_of(values: list[Any], parameter: Any) -> Column | None:
    """None if such values cannot be followed."""
    types = set(map(type, values))
    if types <= set(PLAIN):
        return Tensors(values) if all(tensor.is_cuda for tensor in values) else None
    if parameter is not None and not parameter.is_constexpr and not parameter.annotation:
        if types == {float}:
            return Floats(values)
        if types == {int} and _fit_int32(values):
            return Integers(values)
    return Constants(values) if all(issubclass(each, _IMMUTABLE) for each in types) else None


def _are_same(values: list[Any], others: list[Any]) -> bool:
    return all(map(operator.is_, values, others))


def _fit_int32(values: list[int]) -> bool:
    return _INT32.min <= min(values) and max(values) <= _INT32.max


def _unaligned(addresses: np.ndarray) -> bytes:
    return (addresses & 15).astype(bool).tobytes()
