"""Block pointers and tensor descriptors, as the plain pointers and masks that they stand for."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.ir.nodes import Value
from tilewright.ir.types import (
    I1,
    I32,
    Descriptor,
    Number,
    Pointer,
    Tile,
    Type,
    shape_of,
)
from tilewright.profile.count.graph import Graph


@dataclass(frozen=True)
class Window:
    block: Tile
    base: Value
    sizes: tuple[Value, ...]  # these and the strides are of 64 bits
    strides: tuple[Value, ...]
    offsets: tuple[Value, ...] = ()  # only a block pointer has them

    @property
    def scalars(self) -> tuple[Value, ...]:
        return self.base, *self.sizes, *self.strides, *self.offsets

    def with_scalars(self, scalars: Iterator[Value]) -> "Window":
        base = next(scalars)
        parts = (self.sizes, self.strides, self.offsets)
        return Window(self.block, base, *(tuple(next(scalars) for _ in part) for part in parts))


def block_of(type_: Type) -> Tile | None:
    """What one access moves, if the type is that of a window."""
    moved = type_.block if isinstance(type_, Descriptor) else getattr(type_, "pointee", None)
    return moved if isinstance(moved, Tile) else None


def base_type(block: Tile) -> Pointer:
    assert isinstance(block.element, Number)
    return Pointer(replace(block.element, unsigned=False))


def make_window(graph: Graph, block: Tile, base: Value, scalars: Sequence[Value]) -> Window:
    """`scalars` are the sizes, the strides and any offsets."""
    rank = len(block.shape)
    wide = tuple(graph.resize(scalar) for scalar in scalars[: 2 * rank])
    return Window(block, base, wide[:rank], wide[rank:], tuple(scalars[2 * rank :]))


def advance(graph: Graph, window: Window, steps: Sequence[Value]) -> Window:
    pairs = zip(window.offsets, steps, strict=True)
    return replace(window, offsets=tuple(graph.value("arith.addi", pair) for pair in pairs))


def locate(
    graph: Graph, window: Window, starts: Sequence[Value], clipped: Collection[int]
) -> tuple[Value, Value]:
    """The pointers and the mask of an access. A start that is a tile lists rows to gather."""
    lines = [
        graph.resize(start) if shape_of(start.type) else _line(graph, start, length)
        for start, length in zip(starts, window.block.shape, strict=True)
    ]
    shape = tuple(shape_of(line.type)[0] for line in lines)
    pointers = graph.splat(window.base, shape)
    mask = graph.constant(1, Tile(shape, I1))
    for axis, line in enumerate(lines):
        length = (shape[axis],)
        steps = graph.value("arith.muli", [line, graph.splat(window.strides[axis], length)])
        pointers = graph.value("tt.addptr", [pointers, graph.spread(steps, [axis], shape)])
        if axis in clipped:
            after_start = graph.compare("sge", line, graph.constant(0, line.type))
            before_end = graph.compare("slt", line, graph.splat(window.sizes[axis], length))
            inside = graph.value("arith.andi", [after_start, before_end])
            mask = graph.value("arith.andi", [mask, graph.spread(inside, [axis], shape)])
    return pointers, mask


def _line(graph: Graph, start: Value, length: int) -> Value:
    bounds = {"start": "0 : i32", "end": f"{length} : i32"}
    lanes = graph.value("tt.make_range", (), Tile((length,), I32), **bounds)
    first = graph.splat(graph.resize(start), (length,))
    return graph.value("arith.addi", [graph.resize(lanes), first])
