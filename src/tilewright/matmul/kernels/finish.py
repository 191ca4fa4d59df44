"""The kernels that add up partial sums, in a fixed order so that results repeat from run to run."""

import triton
import triton.language as tl

from tilewright.matmul.kernels.epilogue import finished
from tilewright.matmul.kernels.indices import indexed_rows, store_rows
from tilewright.matmul.kernels.overlap import admit_next_kernel, await_inputs
from tilewright.matmul.kernels.schedule import expert_sizes, grouped_order, stream_shares, sum_slot


@triton.jit(do_not_specialize=["m", "experts", "split_k"])
def finish_kernel(
    partials,
    out,
    extras,
    m,
    n,
    out_n,
    experts,
    split_k,
    BLOCK_N: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHECKED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Adds up [m, split_k, n]."""
    await_inputs(OVERLAP)
    admit_next_kernel(OVERLAP)
    column_tiles = tl.cdiv(n, BLOCK_N)
    rows = tl.program_id(0) // column_tiles + tl.arange(0, 1)
    column_tile = tl.program_id(0) % column_tiles
    used = m
    if EXPERT_LANES > 0:
        used = tl.sum(expert_sizes(extras.rows_per_expert, experts, m, EXPERT_LANES), 0)
    live = rows < used
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    pointers = (partials + rows.to(tl.int64) * split_k * n)[:, None] + columns[None, :]
    mask = live[:, None] & (columns < n)[None, :]
    total = tl.zeros((1, BLOCK_N), tl.float32)
    for split in range(0, split_k, 4):
        for ahead in tl.static_range(4):  # four loads in flight
            total += tl.load(pointers, mask=mask & (split + ahead < split_k), other=0.0)
            pointers += n
    result = finished(total, extras, rows, live, out.dtype.element_ty, ACTIVATION)
    targets, live = indexed_rows(extras.scatter, rows, live, m if CHECKED else None)
    store_rows(out, result, targets, live, column_tile * result.shape[1], out_n)


@triton.jit(
    do_not_specialize=["m", "batches", "steps", "group_m", "programs", "block_m", "block_n"]
)
def finish_stream_kernel(
    partials, out, extras, m, n, out_n, batches, steps, group_m, programs, block_m, block_n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, CHECKED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Adds up a piece of a streamed tile. One compiled kernel serves tiles of every size."""
    await_inputs(OVERLAP)
    admit_next_kernel(OVERLAP)
    row_tiles, column_tiles = tl.cdiv(m, block_m), tl.cdiv(n, block_n)
    per_batch, across = row_tiles * column_tiles, block_n // COLUMNS
    whole, team, _, share = stream_shares(batches * per_batch, programs, row_tiles, group_m, steps)
    pieces = block_m // ROWS * across
    index, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    top, side = grouped_order((whole + index) % per_batch, row_tiles, column_tiles, group_m)
    lines = piece // across * ROWS + tl.arange(0, ROWS)
    rows, strip = top * block_m + lines, index // team
    live = rows < m
    pointers = (partials + lines * across * COLUMNS)[:, None] + piece % across * COLUMNS
    pointers += tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    end = tl.cdiv((strip + 1) * steps, share)
    for first in range(strip * steps // share, end, 4):
        for ahead in tl.static_range(4):  # four loads in flight
            program = (first + ahead) * team + index % team
            slot = sum_slot(program, strip - (first + ahead) * share // steps)
            # It is in range already, but by arithmetic that `tilewright prove` cannot follow.
            slot = tl.minimum(tl.maximum(slot, 0), sum_slot(programs, -1))
            mask = (live & (first + ahead < end))[:, None]
            total += tl.load(pointers + slot * pieces * (ROWS * COLUMNS), mask=mask, other=0.0)
    result = finished(total, extras, rows, live, out.dtype.element_ty, ACTIVATION)
    targets, live = indexed_rows(extras.scatter, rows, live, m if CHECKED else None)
    targets += ((whole + index) // per_batch).to(tl.int64) * m
    store_rows(
        out, result, targets, live, (side * across + piece % across) * result.shape[1], out_n
    )
