"""The matmul kernel, dense, batched or ragged."""

import triton
import triton.language as tl

from tilewright.matmul.kernels.epilogue import write_tile
from tilewright.matmul.kernels.halves import product_by_depth, product_by_rows
from tilewright.matmul.kernels.mxfp4 import mxfp4_product
from tilewright.matmul.kernels.operands import inside, moved
from tilewright.matmul.kernels.overlap import admit_next_kernel, await_inputs, prefetch_weights
from tilewright.matmul.kernels.product import product_in_parts, product_of_halves, tile_product
from tilewright.matmul.kernels.schedule import (
    MOST_SUMS,
    expert_sizes,
    find_expert,
    first_tile,
    grouped_order,
    stream_shares,
    sum_slot,
)
from tilewright.matmul.kernels.variant import streamed, with_rows


@triton.jit
def _locate(tile, row_tiles, m, n, split_k, group_m, ragged, V: tl.constexpr):
    """A tile's (batch of a, batch of b, first row, end of rows, first column), and its split."""
    column_tiles = tl.cdiv(n, V.block_n)
    layer = tile // (row_tiles * column_tiles)
    row_tile, column_tile = grouped_order(
        tile % (row_tiles * column_tiles), row_tiles, column_tiles, group_m
    )
    if V.partial == "split":
        batch, split = layer // split_k, layer % split_k
    else:
        batch, split = layer, tl.zeros_like(layer)
    if V.expert_lanes > 0:
        expert, row, row_end = find_expert(row_tile, ragged[0], ragged[1], ragged[2], V.block_m)
        place = batch, expert, row, tl.minimum(row_end, m), column_tile * V.block_n
    else:
        place = batch, batch, row_tile * V.block_m, m, column_tile * V.block_n
    return place, split


@triton.jit
def _product(a, b, extras, strides, place, sizes, k, first_step, steps, V: tl.constexpr):
    if V.mxfp4:
        total = mxfp4_product(a, b, extras, strides, place, sizes, k, first_step, steps, V)
    elif V.halved == "rows":
        total = product_by_rows(a, b, extras, strides, place, sizes, k, first_step, steps, V)
    elif V.halved == "depth":
        total = product_by_depth(a, b, extras, strides, place, sizes, k, first_step, steps, V)
    elif V.stacked == "halves" and V.b_descriptor > 0:
        total = product_of_halves(a, b, extras, strides, place, sizes, k, first_step, steps, V)
    else:
        total = tile_product(a, b, extras, strides, place, sizes, k, first_step, steps, V)
    return total


@triton.jit
def _run_tile(a, b, out, rest, extras, strides, own, sizes, k, split, steps, V: tl.constexpr):
    """`rest` is `a` as the tile's smaller part loads it."""
    first_step, place = split * steps, inside(own, sizes, V)
    if V.rest_m == 0:
        total = _product(a, b, extras, strides, place, sizes, k, first_step, steps, V)
        # Any earlier, and the next kernel's programs would crowd onto the few SMs that have room.
        admit_next_kernel(V.overlap_launch and not V.persistent)
        write_tile(total, out, extras, strides, place, own, sizes, split, V)
    else:
        MAIN: tl.constexpr = with_rows(V, V.block_m - V.rest_m)
        REST: tl.constexpr = with_rows(V, V.rest_m)
        places = place, moved(place, MAIN.block_m, 0)
        total, remainder = product_in_parts(
            a, b, rest, extras, strides, places, sizes, k, first_step, steps, MAIN, REST
        )
        admit_next_kernel(V.overlap_launch and not V.persistent)
        write_tile(total, out, extras, strides, place, own, sizes, split, MAIN)
        write_tile(remainder, out, extras, strides, places[1], own, sizes, split, REST)


@triton.jit
def _run_short(a, b, out, rest, extras, strides, own, sizes, k, split, steps, V: tl.constexpr):
    """An expert's last tile computes only the parts that have rows."""
    MAIN: tl.constexpr = with_rows(V, V.block_m - V.rest_m)
    SHORT: tl.constexpr = with_rows(V, V.short_m)
    rows = own[3] - own[2]
    if rows <= V.short_m:
        _run_tile(rest, b, out, None, extras, strides, own, sizes, k, split, steps, SHORT)
    elif V.rest_m > 0 and rows <= MAIN.block_m:
        _run_tile(a, b, out, None, extras, strides, own, sizes, k, split, steps, MAIN)
    else:
        _run_tile(a, b, out, rest, extras, strides, own, sizes, k, split, steps, V)


@triton.jit
def _stream(
    a, b, partials, extras, strides, sizes, k, program, tiles, steps, group_m, V: tl.constexpr
):
    """Leaves a sum in `partials` for each tile that this program's run of steps meets."""
    STREAMED: tl.constexpr = streamed(V)
    row_tiles = tl.cdiv(sizes[0], V.block_m)
    whole, team, strips, share = stream_shares(tiles, tl.num_programs(0), row_tiles, group_m, steps)
    # The last strip may have no tile for this member of its team.
    own_strips = strips - (whole + (strips - 1) * team + program % team >= tiles).to(tl.int32)
    start = program // team * share
    end = tl.minimum(start + share, own_strips * steps)
    met = tl.where(start < end, tl.cdiv(end, steps) - start // steps, 0)
    for index in range(tl.minimum(met, MOST_SUMS)):
        strip = start // steps + index
        tile = whole + strip * team + program % team
        own = _locate(tile, row_tiles, sizes[0], sizes[1], 1, group_m, None, V)[0]
        place, first_step = inside(own, sizes, V), tl.maximum(start - strip * steps, 0)
        count = tl.minimum(end - strip * steps, steps) - first_step
        tl.assume(count > 0)
        total = _product(a, b, extras, strides, place, sizes, k, first_step, count, V)
        sums = partials + sum_slot(program, index) * (V.block_m * V.block_n)
        write_tile(total, sums, extras, strides, place, own, sizes, first_step, STREAMED)


# These vary with m. Triton would compile again whenever one became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["a_rows", "m", "batches", "split_k", "steps", "group_m"])
def matmul_kernel(
    a, b, out, rest, weights, partials, extras, strides, a_rows, m, n, k, out_n, batches,
    split_k, steps, group_m, V: tl.constexpr,
):  # fmt: skip
    """`batches` counts the experts if there are any. A split sums `steps` blocks of k.

    `rest` is a descriptor of `a` for a tile's smaller part, if there is one and TMA loads it.
    """
    # If the loop over k might not run, ptxas waits for each tensor-core instruction in turn.
    tl.assume(steps > 0)
    first = first_tile(V.xcd_swizzle)
    if weights is not None:
        own, part = _locate(first, tl.cdiv(m, V.block_m), m, n, split_k, group_m, None, V)
        prefetch_weights(weights, strides.b, own, n, k, part * steps * V.block_k, V)
    await_inputs(V.overlap_launch)
    if V.expert_lanes > 0:
        expert_rows = expert_sizes(extras.rows_per_expert, batches, m, V.expert_lanes)
        expert_tiles = tl.cdiv(expert_rows, V.block_m)
        ragged = expert_rows, expert_tiles, tl.cumsum(expert_tiles, 0)
        if V.checked:  # no tile may start from a sum that has wrapped
            wide = tl.sum(expert_tiles.to(tl.int64), 0)
            row_tiles = tl.where(wide <= m // V.block_m + batches, wide, 0).to(tl.int32)
        else:
            row_tiles = tl.sum(expert_tiles, 0)
        tiles = row_tiles * tl.cdiv(n, V.block_n) * split_k
    else:
        ragged = m, m, m  # never read, but Triton wants a value
        row_tiles = tl.cdiv(m, V.block_m)
        tiles = batches * row_tiles * tl.cdiv(n, V.block_n) * split_k
    sizes = m, n, out_n, split_k, m if a_rows is None else a_rows
    part_of_a = a if rest is None else rest

    if V.persistent:
        whole = tiles - tiles % tl.num_programs(0) if V.stream_k else tiles
        # Flattened, the pipeline loads the next tile's operands during this tile's epilogue.
        # With two products in such a loop, ptxas waits for each tensor-core instruction in turn.
        FLATTEN: tl.constexpr = V.rest_m == 0 and (V.stacked != "halves" or V.b_descriptor == 0)
        for tile in tl.range(first, whole, tl.num_programs(0), flatten=FLATTEN):
            place, split = _locate(tile, row_tiles, m, n, split_k, group_m, ragged, V)
            _run_tile(a, b, out, part_of_a, extras, strides, place, sizes, k, split, steps, V)
        if V.stream_k:
            _stream(a, b, partials, extras, strides, sizes, k, first, tiles, steps, group_m, V)
        admit_next_kernel(V.overlap_launch)
    elif first < tiles:
        place, split = _locate(first, row_tiles, m, n, split_k, group_m, ragged, V)
        if V.short_m > 0:
            _run_short(a, b, out, part_of_a, extras, strides, place, sizes, k, split, steps, V)
        else:
            _run_tile(a, b, out, part_of_a, extras, strides, place, sizes, k, split, steps, V)
