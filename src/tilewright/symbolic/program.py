"""What symbolic capture yields: buffers, the steps that use them, and the guards they rest on."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

import torch

from tilewright.ir.location import Frame
from tilewright.launch import Descriptor, Launch, Scalar
from tilewright.symbolic import expr
from tilewright.symbolic.expr import Expr, Symbol, Value


@dataclass(frozen=True, eq=False)
class Buffer:
    """One allocation. A `constant` was captured from outside, or is a literal."""

    role: Literal["input", "constant", "temporary", "table"]
    size_bytes: Value
    address: Symbol
    on_host: bool = False  # as the function sees it


@dataclass(frozen=True)
class View:
    """A tensor. Strides and the offset count elements."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    offset: Value = 0

    @property
    def numel(self) -> Value:
        return expr.mul(*self.shape)

    @property
    def nbytes(self) -> Value:
        return expr.mul(self.numel, self.dtype.itemsize)

    @property
    def offset_bytes(self) -> Value:
        return expr.mul(self.offset, self.dtype.itemsize)

    @property
    def address(self) -> Value:
        return expr.add(self.buffer.address, self.offset_bytes)

    def with_dims(self, dims: Sequence[tuple[Value, Value]], skip: Value = 0) -> "View":
        """The same memory under other (size, stride) pairs, `skip` elements further on."""
        shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)
        return replace(self, shape=shape, strides=strides, offset=expr.add(self.offset, skip))

    @property
    def dims(self) -> list[tuple[Value, Value]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def is_row_major(self) -> bool:
        """For any sizes."""
        axes = enumerate(self.dims, 1)
        return all(n == 1 or stride == expr.mul(*self.shape[at:]) for at, (n, stride) in axes)

    def mapped(self, change: Callable[[Value], Value]) -> "View":
        shape, strides = tuple(map(change, self.shape)), tuple(map(change, self.strides))
        return View(self.buffer, self.dtype, shape, strides, change(self.offset))


Argument = View | Scalar | Descriptor[View]


def memory_of(argument: Argument) -> View | None:
    if isinstance(argument, Descriptor):
        return argument.base
    return argument if isinstance(argument, View) else None


@dataclass(frozen=True, eq=False)
class Dispatch:
    """Makes the first launch whose condition holds, which is all that its kernel assumes."""

    name: str
    cases: tuple[tuple[Value, Launch[Argument]], ...]
    line: Frame
    gap: str = ""  # which calls have no case
    meaning: tuple[Any, ...] = ()  # of a copy or a fill: its name, its result and its operands


@dataclass(frozen=True, eq=False)
class Fill:
    """Sets each byte of a dense tensor."""

    to: View
    byte: int
    line: Frame


@dataclass(frozen=True, eq=False)
class Copy:
    to: View
    source: View  # which is dense, and has the same layout
    line: Frame


@dataclass(frozen=True, eq=False)
class Table:
    """Makes the buffer of `to` from words. A float stands for its bits."""

    to: View
    words: tuple[Value, ...]
    line: Frame

    @property
    def typed_words(self) -> list[tuple[str, Value]]:
        """Each with Triton's name for its type, which a fused launch has given already."""
        return [word if isinstance(word, tuple) else (word_type(word), word) for word in self.words]


def word_type(value: Value) -> str:
    return "fp64" if expr.kind_of(value) is float else "i64"


@dataclass(frozen=True, eq=False)
class Read:
    """`.item()`."""

    result: Symbol
    source: View
    line: Frame


@dataclass(frozen=True, eq=False)
class Require:
    """Fails the call where torch would raise."""

    condition: Value
    message: str
    line: Frame


@dataclass(frozen=True, eq=False)
class Callback:
    """A torch function that the library's user must supply."""

    function: str
    call: str  # JSON: the arguments, with indices into `values`
    text: str  # the same, as Python
    values: tuple[View | Value, ...]  # tensors and numbers that go in, and then the results
    written: tuple[int, ...]
    results: int
    pure: bool
    line: Frame
    context: str = ""  # the module that called it, and the user's line if `line` is a library's
    reason: str = ""  # why it is no kernel

    @property
    def name(self) -> str:
        """By which a program sets it. Other calls of its function get a number after that."""
        name = self.function.removesuffix(".__get__").removesuffix(".default").split(".")[-1]
        return name.strip("_") if name.startswith("__") else name

    @property
    def recipe(self) -> dict[str, Any]:
        """As `export.json` has it."""
        return {"function": self.function, **json.loads(self.call), "written": self.written}


@dataclass(frozen=True, eq=False)
class Choice:
    """Runs the first branch whose condition holds."""

    branches: tuple[tuple[Value, tuple["Step", ...]], ...]
    line: Frame


@dataclass(frozen=True, eq=False)
class Tuned:
    """Runs the branch, one for each autotune config, that is fastest for `key`."""

    name: str
    group: str  # steps of one group share their choices
    key: tuple[Value, ...]
    branches: tuple[tuple[str, tuple["Step", ...]], ...]
    known: tuple[tuple[int, ...], int] | None  # a key, and what Python chose for it
    line: Frame


@dataclass(frozen=True, eq=False)
class Store:
    """Sets a number that the next call will find."""

    variable: Symbol
    value: Value
    line: Frame


Step = Dispatch | Fill | Copy | Table | Read | Require | Callback | Choice | Tuned | Store

# A "composite" is one of tilewright's own functions, whose steps depend on how it is captured.
CallKind = Literal["torch", "kernel", "tuner", "composite", "draw", "return"]


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor in a call. Those that the run was given or has made are numbered."""

    number: int | None
    view: View
    captured: Any = None  # the real tensor that it is, or is a view of


@dataclass(eq=False)
class Call:
    """Something that the function's own code has called, and the steps that stand for it."""

    kind: CallKind
    function: Any
    arguments: Any
    line: Frame
    result: Any = None
    steps: tuple[Step, ...] = ()
    error: tuple[type[Exception], tuple[Any, ...]] | None = None
    is_candidate: bool = False  # for an autotune config, so the tuner's call has its steps too


@dataclass(frozen=True)
class Guard:
    """Something that the function's Python code was seen to rely on."""

    condition: Expr
    line: Frame = field(compare=False)
    # It turned a number into a constant, so there are as many other outcomes as values.
    fixes: Expr | None = field(default=None, compare=False)

    @property
    def tests_property(self) -> bool:
        return any(each.is_property for each in expr.symbols_of(self.condition))


@dataclass(frozen=True, eq=False)
class Path:
    """What the function does whenever all of `guards` hold."""

    guards: tuple[Guard, ...]
    assignment: dict[Symbol, Any]  # one call that takes this path
    steps: tuple[Step, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    result: Any = None  # a tree whose leaves are views, values and other constants
    error: str | None = None  # why such calls fail
    calls: tuple[Call, ...] = ()
    is_python_only: bool = False  # only a caller in Python can take it, by a property of a tensor
    as_recorded: "Path | None" = None  # before its callbacks became kernels
    keeps_callbacks: bool = False  # the library has that too, for a program that sets one of them


def branches_of(step: Step) -> list[tuple[Step, ...]]:
    branches = step.branches if isinstance(step, Choice | Tuned) else ()
    return [inner for _, inner in branches]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, and those inside them."""
    for step in steps:
        yield step
        for inner in branches_of(step):
            yield from walk(inner)


def launches_in(steps: Sequence[Step]) -> Iterator[Launch[Argument]]:
    dispatches = (step for step in walk(steps) if isinstance(step, Dispatch))
    return (launch for step in dispatches for _, launch in step.cases)


def contents(item: object) -> Iterator[View | Expr]:
    """Every view and every expression that a step mentions."""
    pending = [item]
    while pending:
        if isinstance(item := pending.pop(), tuple):
            pending += item[::-1]
            continue
        if isinstance(item, (View, Expr)):
            yield item
        kind: Any = type(item)
        pending += [getattr(item, name) for name in _fields_with_contents(kind)]


@functools.cache
def _fields_with_contents(kind: Any) -> tuple[str, ...]:
    """The last first."""
    if issubclass(kind, Launch):
        return "args", "grid"
    is_open = not issubclass(kind, Expr | Buffer | Frame) and is_dataclass(kind)
    return tuple(each.name for each in reversed(fields(kind))) if is_open else ()


def moved(item: Any, buffers: Mapping[Buffer, Buffer]) -> Any:
    """A copy of a step that works on other buffers."""
    addresses = {old.address: new.address for old, new in buffers.items()}

    def copy(part: Any) -> Any:
        if isinstance(part, Expr):
            return expr.substitute(part, addresses)
        if isinstance(part, View):
            return replace(part, buffer=buffers[part.buffer]) if part.buffer in buffers else part
        if type(part) is tuple:
            return tuple(map(copy, part))
        if isinstance(part, Launch):
            return replace(part, args=tuple(map(copy, part.args)))
        if isinstance(part, Step | Scalar | Descriptor):
            return replace(part, **{f.name: copy(getattr(part, f.name)) for f in fields(part)})
        return part

    return copy(item)


def buffers_in(item: object) -> Iterator[Buffer]:
    return (part.buffer for part in contents(item) if isinstance(part, View))


def symbols_in(item: object) -> Iterator[Symbol]:
    for part in set(contents(item)):
        if isinstance(part, View):
            yield part.buffer.address
            yield from expr.symbols_of(*part.shape, *part.strides, part.offset)
        else:
            yield from expr.symbols_of(part)
