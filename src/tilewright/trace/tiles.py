"""Reads tiles in the compact form that the engine writes. `viewer/decode.js` does the same."""

import math
from typing import NamedTuple

import numpy as np

from tilewright.ir.types import Shape

_SHARED = 1 << 16  # the lanes are those of an earlier tile
_SET_BITS = [[bit for bit in range(8) if byte >> bit & 1] for byte in range(256)]


class Tile(NamedTuple):
    """A number is `base + data[i] + Σ step[d]·i[d]`. For a mask, each step is a pair of bounds."""

    shape: Shape
    base: int
    steps: dict[int, int]  # by dimension
    data: np.ndarray | None  # with length 1 along the dimensions that it is the same on

    def integers(self) -> np.ndarray:
        lanes = np.full(self.shape, self.base, np.int64)
        for dim, step in self.steps.items():
            lanes += self._index(dim) * step
        if self.data is not None:
            lanes += self.data
        return lanes

    def mask(self) -> np.ndarray:
        lanes = np.full(self.shape, bool(self.base))
        for dim, bounds in self.steps.items():
            lanes &= (bounds & 0xFFFFFFFF <= self._index(dim)) & (self._index(dim) < bounds >> 32)
        if self.data is not None:
            lanes &= self.data != 0
        return lanes

    def numbers(self, dtype: str) -> np.ndarray:
        """Floats narrower than float32 come as float32, which holds them exactly."""
        if dtype == "bool":
            return self.mask()
        if "int" in dtype:
            return self.integers().astype(dtype)
        size = 8 if dtype == "float64" else 4
        bits = np.array(self.base).astype(f"i{size}") if self.data is None else self.data
        return np.broadcast_to(bits.view(f"f{size}"), self.shape).copy()

    def _index(self, dim: int) -> np.ndarray:
        return np.arange(self.shape[dim]).reshape(-1, *[1] * (len(self.shape) - 1 - dim))


class Reader:
    def __init__(self, words: np.ndarray) -> None:
        self._words, self._at = words, 0
        self._integers = words.data  # indexing it is several times faster

    @property
    def exhausted(self) -> bool:
        return self._at >= len(self._words)

    def word(self) -> int:
        self._at += 1
        return self._integers[self._at - 1]

    def tile(self, shape: Shape) -> Tile:
        head, base = self.word(), self.word()
        steps = {dim: self.word() for dim in _SET_BITS[head & 0xFF]}
        width = head >> 8 & 0xFF
        if not width:
            return Tile(shape, base, steps, None)
        held = [size if head >> 32 + dim & 1 else 1 for dim, size in enumerate(shape)]
        lanes = math.prod(held)
        if head & _SHARED:
            start = self.word()
        else:
            start = self._at
            self._at += (lanes * width + 7) // 8
        data = self._words[start:].view(f"i{width}")[:lanes]
        return Tile(shape, base, steps, data.reshape(held))
