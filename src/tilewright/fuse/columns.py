"""Follows one argument of a `foreach` from call to call, and keeps its words for the table.

`update` takes as many values as before, and is false if they would change a launch in more than
those words. `version` goes up whenever the words change.
"""

from array import array
from typing import Any

import numpy as np
import triton
from torch import Tensor

from tilewright.compat.fast.layouts import (
    PLAIN,
    extent_bytes,
    read_layouts,
    sameness_test,
    tensor_follower,
)

_INT32 = np.iinfo(np.int32)
_IMMUTABLE = (int, float, str, type(None), triton.language.dtype, triton.JITFunction)


class Constants:
    def __init__(self, values: list[Any]) -> None:
        self._values, self._are_same = list(values), sameness_test(values)

    def update(self, values: list[Any]) -> bool:
        # `repr` tells apart what `==` would not: 1 and True, or 0.0 and -0.0.
        return bool(self._are_same(values)) or (
            _are_immutable(values) and values == self._values and repr(values) == repr(self._values)
        )


class Floats:
    def __init__(self, values: list[Any]) -> None:
        self._bits, self.version = b"", 0
        self.update(values)

    def update(self, values: list[Any]) -> bool:
        if set(map(type, values)) != {float}:
            return False
        if (bits := array("f", values).tobytes()) != self._bits:
            self._bits, self.words = bits, np.frombuffer(bits, np.int32)
            self.version += 1
        return True


class Integers:
    """They may change as far as Triton would not compile anew."""

    def __init__(self, values: list[Any]) -> None:
        self._values, self._are_same = list(values), sameness_test(values)
        self.words, self.version = np.array(values, np.int64), 0

    def update(self, values: list[Any]) -> bool:
        if self._are_same(values):
            return True
        if set(map(type, values)) != {int} or not _fit_int32(values):
            return False
        if values != self._values:
            old, new = self.words, np.array(values, np.int64)
            if ((old == 1) != (new == 1)).any() or ((old % 16 == 0) != (new % 16 == 0)).any():
                return False
            self._values, self._are_same, self.words = list(values), sameness_test(values), new
            self.version += 1
        return True


class Tensors:
    """`words` stays the same array."""

    def __init__(self, tensors: list[Tensor], layouts: bytes) -> None:
        self.words, self.version = np.array(list(map(Tensor.data_ptr, tensors)), np.int64), 0
        self.extents = np.array(list(map(extent_bytes, tensors)), np.int64)
        self._follow = tensor_follower(layouts, self.words)

    def update(self, tensors: list[Any]) -> bool:
        change = self._follow(tensors)
        self.version += change != 0
        return change >= 0


Column = Constants | Floats | Integers | Tensors


def column_of(values: list[Any], parameter: Any) -> Column | None:
    """None if such values cannot be followed."""
    types = set(map(type, values))
    if types <= set(PLAIN):
        read = all(tensor.is_cuda for tensor in values) and read_layouts(values)
        return Tensors(values, read.key) if read else None
    if parameter is not None and not parameter.is_constexpr and not parameter.annotation:
        if types == {float}:
            return Floats(values)
        if types == {int} and _fit_int32(values):
            return Integers(values)
    return Constants(values) if _are_immutable(values) else None


def _are_immutable(values: list[Any]) -> bool:
    return all(issubclass(each, _IMMUTABLE) for each in set(map(type, values)))


def _fit_int32(values: list[int]) -> bool:
    return _INT32.min <= min(values) and max(values) <= _INT32.max
