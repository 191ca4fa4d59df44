"""The sizes of a part's tiles. They follow the bounds of its sizes, so it needs one binary."""

from dataclasses import dataclass

from tilewright.export.lowering import nodes, parts
from tilewright.export.lowering.parts import Part
from tilewright.symbolic.expr import Value, apply, is_static
from tilewright.symbolic.recorder import current

_LANES = 1024  # eight for each thread of four warps, which is one load of 16-bit values
_WIDEST = 4096
_SQUARE = 64
_MANY_ROWS = 1 << 16
_WIDEST_DYNAMIC = 256  # a size that varies may be far below its bound
_ENGINE_LANES = 16384  # the CPU engine pays for each instruction, and not for each register


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    row_blocks: Value
    column_blocks: Value
    warps: int = 4
    loops: bool = False  # each program goes through all the columns
    depth: int = 0  # of a product's or a reduction's step

    def block_of(self, length: Value) -> int:
        return block_for(length, self.depth)


def block_for(size: Value, limit: int) -> int:
    """The power of two that holds so many, if that is within the limit."""
    return min(limit, apply("next_power_of_2", int(max(1, min(nodes.greatest(size), limit)))))


def blocks(size: Value, block: int) -> Value:
    return size if block == 1 else current().simplify(apply("floordiv", size + block - 1, block))


def tiles_of(part: Part) -> Tiles:
    rows, columns = part.row_count, part.column_count
    setting = current().setting
    lanes = _LANES if setting.specializes else _ENGINE_LANES
    if dots := list(part.nodes("dot")):
        # Narrow tiles give each SM a share of the weights, and deep ones keep loads in flight.
        width = 32 if nodes.least(columns) >= 32 * setting.gpu.sm_count else 16
        width = width if setting.specializes else max(16, block_for(columns, 256))
        step_bytes = 512 if setting.gpu.shared_bytes_per_block > 160_000 else 256
        depth = step_bytes // max(dot.args[0].dtype.itemsize for dot in dots)
        return Tiles(
            parts.DOT_ROWS, width, blocks(rows, parts.DOT_ROWS), blocks(columns, width), depth=depth
        )
    if not (reductions := list(part.nodes("reduce"))):
        is_long = is_static(columns) or rows == 1
        width = block_for(columns, lanes if is_long else _WIDEST_DYNAMIC)
        height = block_for(rows, lanes // width)
        if setting.specializes and _transposes(part):  # both sides then move whole cache lines
            width, height = block_for(columns, _SQUARE), block_for(rows, _SQUARE)
        return Tiles(height, width, blocks(rows, height), blocks(columns, width))

    lengths = [columns, *(each.args[1].args[1] for each in reductions)]
    depth = max(block_for(n, _WIDEST if is_static(n) else _LANES // 2) for n in lengths)
    if part.column is None and _runs_along_rows(part):
        depth, lanes = min(depth, 2048 // block_for(rows, _SQUARE)), max(lanes, 2048)
    width, height = block_for(columns, depth), block_for(rows, max(1, lanes // depth))
    warps, loops = 8 if height * depth >= 2048 else 4, nodes.greatest(columns) > width
    if setting.specializes and depth < _LANES and nodes.greatest(rows) >= _MANY_ROWS:
        height *= 2  # each thread then has two loads in flight
    return Tiles(height, width, blocks(rows, height), 1, warps, loops, depth)


def _transposes(part: Part) -> bool:
    """Whether some load has its neighbours in memory in the next row, and not the next column."""
    if not part.rows or nodes.greatest(part.rows[-1].args[1]) < _SQUARE // 4:
        return False
    steps = (dict(load.args[1].args[1:]) for load in part.nodes("load"))
    return any(each.get(part.rows[-1]) == 1 and each.get(part.column, 1) != 1 for each in steps)


def _runs_along_rows(part: Part) -> bool:
    """Whether neighbours in memory are in different rows, as for a sum over the first axis."""
    loads = [load for load in part.nodes("load") if load.axes - set(part.rows)]
    inner = {atom for load in loads for atom, step in load.args[1].args[1:] if step == 1}
    return bool(inner) and inner <= set(part.rows)
