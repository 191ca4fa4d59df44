"""Loads a tile's operands, by TMA or through pointers, as [lines, k]: rows of a, columns of b."""

import triton
import triton.language as tl

from tilewright.matmul.kernels.indices import indexed_rows
from tilewright.matmul.planner.problem import SCALE_BLOCK

_BLOCK = tl.constexpr(SCALE_BLOCK)


@triton.jit
def stacked_columns(columns, out_n):
    """Where a gate's weights, stacked before those of its partner, hold interleaved columns."""
    return columns // 2 + columns % 2 * out_n


@triton.jit
def halved_column(column, WIDTH: tl.constexpr):
    """Where the gates of `WIDTH` columns start. A tile that is moved `inside` is aligned to 32."""
    return tl.multiple_of(column // 2, min(WIDTH, 32) // 2)


@triton.jit
def _weight_columns(column, n, out_n, V: tl.constexpr):
    """The columns of b in the order that a tile holds them, and which of those exist."""
    lanes = tl.arange(0, V.block_n)
    if V.stacked == "halves":
        HALF: tl.constexpr = V.block_n // 2
        pairs = halved_column(column, V.block_n) + lanes % HALF
        columns, live = pairs + lanes // HALF * out_n, pairs < out_n
    else:
        columns, live = column + lanes, column + lanes < n
        if V.stacked == "pairs":
            columns = stacked_columns(columns, out_n)
    return columns, live


@triton.jit
def line_pointers(base, strides, batch, lines, DEPTH: tl.constexpr):
    along_k = tl.arange(0, DEPTH).to(tl.int64) * strides[2]
    starts = base + batch.to(tl.int64) * strides[0] + lines.to(tl.int64) * strides[1]
    return starts[:, None] + along_k[None, :]


@triton.jit
def load_lines(pointers, stride_k, live, at, k, EVEN_K: tl.constexpr, MODIFIER: tl.constexpr):
    mask = live[:, None]
    if not EVEN_K:
        mask = mask & (tl.arange(0, pointers.shape[1]) < k - at)[None, :]
    pointers += tl.cast(at, tl.int64) * stride_k
    return tl.load(pointers, mask=mask, other=0.0, cache_modifier=MODIFIER)


@triton.jit
def _copied_tile(descriptor, batch, line, at, RANK: tl.constexpr, K_MAJOR: tl.constexpr):
    if K_MAJOR:
        outer, inner = line, at
    else:
        outer, inner = at, line
    if RANK == 3:
        tile = descriptor.load([batch, outer, inner])
        tile = tile.reshape(tile.shape[1], tile.shape[2])
    else:
        tile = descriptor.load([outer, inner])
    if not K_MAJOR:
        tile = tile.T
    return tile


@triton.jit
def rows_of(extras, place, sizes, V: tl.constexpr):
    """The rows of a that a tile takes, and which of those exist."""
    rows = place[2] + tl.arange(0, V.block_m)
    live = rows < place[3]
    return indexed_rows(extras.gather, rows, live, sizes[4] if V.checked else None)[0], live


@triton.jit
def columns_of(place, sizes, V: tl.constexpr):
    return _weight_columns(place[4], sizes[1], sizes[2], V)


@triton.jit
def load_rows(a, rows, strides, place, at, k, V: tl.constexpr):
    """`rows` is what `rows_of` gave. The pointers are the same for every `at`, and are hoisted."""
    if V.a_descriptor == 0:
        pointers = line_pointers(a, strides.a, place[0], rows[0], V.block_k)
        tile = load_lines(pointers, strides.a[2], rows[1], at, k, V.even_k, "")
    else:
        tile = _copied_tile(a, place[0], place[2], at, V.a_descriptor, V.a_k_major)
    return tile


@triton.jit
def load_columns(b, columns, strides, place, at, k, V: tl.constexpr):
    """`at` and `k` count the elements of b. A descriptor of pairs has a dimension for the pair."""
    if V.b_descriptor == 0:
        pointers = line_pointers(b, strides.b, place[1], columns[0], V.block_k >> V.mxfp4)
        MODIFIER: tl.constexpr = V.weight_cache_modifier
        tile = load_lines(pointers, strides.b[2], columns[1], at, k, V.even_k, MODIFIER)
    elif V.stacked == "pairs":
        tile = b.load([place[1], place[4] // 2, 0, at])
        tile = tile.reshape(V.block_n, tile.shape[3])
    else:
        tile = _copied_tile(b, place[1], place[4], at, V.b_descriptor, V.b_k_major)
    return tile


@triton.jit
def inside(own, sizes, V: tl.constexpr):
    """The place to compute for a tile that overhangs an operand: moved back, to end with it.

    TMA takes several times as long to fill a line with zeros as to copy one. What the tile then
    shares with its neighbour is masked from its result, so TMA must not be the one to store it.
    """
    batch, weight, row, row_end, column = own
    if V.a_descriptor > 0 and V.out_descriptor == 0:
        end = sizes[0] if V.a_k_major else tl.cdiv(sizes[0], 16) * 16  # a box starts aligned
        row = tl.minimum(row, tl.maximum(end - V.block_m, 0))
    if V.moves_columns:
        last = tl.maximum(sizes[1] - V.block_n, 0)
        column = tl.multiple_of(tl.minimum(column, last), min(V.block_n, 32))
    return batch, weight, row, row_end, column


@triton.jit
def moved(place, rows, columns):
    return place[0], place[1], place[2] + rows, place[3], place[4] + columns


@triton.jit
def _scales(scale, strides, batch, lines, live, at, k):
    offset = batch.to(tl.int64) * strides[0] + tl.cast(at // _BLOCK, tl.int64) * strides[2]
    pointers = scale + offset + lines.to(tl.int64) * strides[1]
    return tl.load(pointers, mask=live & (at < k), other=0.0).to(tl.float32)


@triton.jit
def block_scales(extras, rows, columns, strides, place, at, k, V: tl.constexpr):
    """Those of a and of b at a depth. Each is one number, or broadcasts to the product."""
    of_a, of_b = tl.full((), 1.0, tl.float32), tl.full((), 1.0, tl.float32)
    if V.a_blocks:
        lines, live = _along(rows[0], V.swap_operands), _along(rows[1], V.swap_operands)
        of_a = _scales(extras.a_scale, strides.a_scale, place[0], lines, live, at, k)
    if V.b_blocks and V.stacked == "" and V.block_n <= _BLOCK:
        of_b = _scales(extras.b_scale, strides.b_scale, place[1], place[4] // _BLOCK, True, at, k)
    elif V.b_blocks:
        ACROSS: tl.constexpr = not V.swap_operands
        lines, live = _along(columns[0] // _BLOCK, ACROSS), _along(columns[1], ACROSS)
        of_b = _scales(extras.b_scale, strides.b_scale, place[1], lines, live, at, k)
    return of_a, of_b


@triton.jit
def _along(vector, ACROSS: tl.constexpr):
    return vector[None, :] if ACROSS else vector[:, None]
