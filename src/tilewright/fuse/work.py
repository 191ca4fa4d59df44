"""The pieces of work that can be deferred: fusible calls, other launches, and pointwise ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.fuse.body import Body, Hints
from tilewright.fuse.order import Span
from tilewright.ir.location import Frame
from tilewright.launch import Grid, Parameter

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


class Cell(NamedTuple):
    """An address that a reduction takes, and that has no element for each lane."""

    dtype: torch.dtype
    slot: int


@dataclass(slots=True)
class Step(Work):
    """A pointwise op. One that only reduces has its first operand for `out`."""

    formula: str
    operands: Sequence[Any]  # a `Memory`, a `Cell`, what stands for a scalar, or None if unused
    out: Memory
