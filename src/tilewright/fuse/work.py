"""The pieces of work that can be put off: fusible calls, other launches, and pointwise ops."""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.capture.deferral import Grid
from tilewright.capture.specialization import Parameter
from tilewright.fuse.body import Body, Hints
from tilewright.fuse.order import Span
from tilewright.ir.location import Frame

# The table of owners takes four bytes a program, and a launch this large gains nothing by fusion.
MAX_PROGRAMS = 1 << 22
_INT32, _INT32_LIMIT = struct.Struct("i"), 1 << 31


@dataclass(slots=True)
class Work:
    name: str
    caller: Frame
    spans: Sequence[Span]


@dataclass(slots=True)
class Call(Work):
    body: Body
    hints: Hints
    grid: Grid
    words: Sequence[int]  # one for each parameter
    slots: Sequence[int | None]  # where each word comes from, unless it is a constant
    parameters: Sequence[Parameter] = ()
    item: int | None = None  # of a `foreach`


@dataclass(slots=True)
class Solitary(Work):
    reason: str
    run: Callable[..., object]


class Memory(NamedTuple):
    """A dense tensor that a pointwise op uses."""

    address: int
    dtype: torch.dtype
    elements: int
    storage: int  # names it among those that may be dropped
    slot: int = -1


@dataclass(slots=True)
class Step(Work):
    """A pointwise op."""

    formula: str
    operands: Sequence[Any]  # a `Memory`, what stands for a scalar, or None if it is not used
    out: Memory


def word_of(kind: str, value: Any) -> int:
    """A scalar argument as the table holds it."""
    if kind == "i32" and type(value) is int and -_INT32_LIMIT <= value < _INT32_LIMIT:
        return value
    if kind == "fp32":
        return _INT32.unpack(array("f", [value]))[0]
    if kind == "fp64":
        return struct.unpack("q", struct.pack("d", value))[0]
    half = 1 << int(kind[1:]) - 1
    return int(bool(value)) if half == 1 else (value.__index__() + half) % (2 * half) - half


def extent_bytes(tensor: torch.Tensor) -> int:
    """From the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
