"""Indices that the user gives, and the host never sees: they are checked on the GPU.

The check is a kernel of its own. An assertion is a call, and in a kernel with any call ptxas waits
for each of Hopper's tensor-core instructions in turn. Each use of an index is also kept in bounds,
since a fused launch may come first, and the checker goes on after an assertion.
"""

import triton
import triton.language as tl

from tilewright.matmul.kernels.overlap import admit_next_kernel, await_inputs


@triton.jit
def indexed_rows(index, rows, live, limit):
    """`index[rows]`, and which of those are live. With no `limit` they are taken on trust."""
    if index is not None:
        rows = tl.load(index + rows, mask=live, other=0)
        if limit is not None:
            live &= (rows >= -limit) & (rows < limit)
            rows = tl.where(live, rows + tl.where(rows < 0, limit, 0), 0)
    return rows.to(tl.int64), live


@triton.jit(do_not_specialize=["a_rows", "m", "experts"])
def check_indices_kernel(
    rows_per_expert,
    gather,
    scatter,
    marks,
    a_rows,
    m,
    experts,
    BLOCK: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """`marks` has room for m integers, and may hold anything."""
    await_inputs(OVERLAP)
    admit_next_kernel(OVERLAP)
    rows, used = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), m
    if rows_per_expert is not None:
        lanes = tl.arange(0, EXPERT_LANES)
        counts = tl.load(rows_per_expert + lanes, mask=lanes < experts, other=0)
        tl.device_assert(counts >= 0, "`rows_per_expert` has a negative count")
        total = tl.sum(tl.minimum(tl.maximum(counts, 0), m + 1).to(tl.int64), 0)
        tl.device_assert(total <= m, "`rows_per_expert` adds up to more than the rows")
        used = tl.minimum(total, m)
    if gather is not None:
        inside = indexed_rows(gather, rows, rows < used, a_rows)[1]
        tl.device_assert(inside | (rows >= used), "`gather` has an index that is out of bounds")
    if scatter is not None:
        _assert_permutation(scatter, marks, rows, m)


@triton.jit
def _assert_permutation(scatter, marks, rows, m):
    targets, inside = indexed_rows(scatter, rows, rows < m, m)
    tl.device_assert(inside | (rows >= m), "`scatter` has an index that is out of bounds")
    # Of two rows with one target, the later finds the earlier's mark. What `marks` held before
    # counts only if it is true as well, so nothing has to clear them.
    rivals = tl.atomic_xchg(marks + targets, rows, mask=inside, sem="relaxed")
    is_row = inside & (rivals >= 0) & (rivals < m) & (rivals != rows)
    theirs, is_row = indexed_rows(scatter, rivals, is_row, m)
    tl.device_assert(~is_row | (theirs != targets), "`scatter` names a row twice")


@triton.jit
def store_rows(out, tile, rows, live, column, width, first_column=None):
    columns = column + tl.arange(0, tile.shape[1])
    pointers = (out + rows.to(tl.int64) * width)[:, None] + columns[None, :]
    wanted = columns < width
    if first_column is not None:
        wanted &= columns >= first_column
    tl.store(pointers, tile, mask=live[:, None] & wanted[None, :])
