"""The pieces of work that can be put off: fusible calls, other launches, and pointwise ops."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.capture.deferral import Grid
from tilewright.capture.launch import Pointer
from tilewright.capture.specialization import Parameter
from tilewright.fuse.body import Body, Hints
from tilewright.fuse.order import Span
from tilewright.ir.location import Frame

# The table of owners takes four bytes a program, and a launch this large gains nothing by fusion.
MAX_PROGRAMS = 1 << 22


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
    views: Mapping[int, Pointer]  # by parameter, and only if launches are inspected
    parameters: Sequence[Parameter] = ()
    item: int | None = None  # of a `foreach`


@dataclass(slots=True)
class Solitary(Work):
    reason: str
    run: Callable[[], object]


class Memory(NamedTuple):
    """A dense tensor that a pointwise op uses."""

    address: int
    dtype: torch.dtype
    elements: int
    storage: int  # its key among the storages that are kept alive


@dataclass(slots=True)
class Step(Work):
    """A pointwise op."""

    formula: str
    operands: Sequence[Memory | float | None]  # None if the formula does not use it
    out: Memory


def word_of(kind: str, value: Any) -> int:
    """A scalar argument as the table holds it."""
    if kind == "fp32":
        return struct.unpack("i", ctypes.c_float(value))[0]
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
