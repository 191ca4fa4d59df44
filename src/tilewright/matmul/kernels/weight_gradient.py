"""The gradient of experts' weights: a matmul that is ragged along the summed dimension."""

import triton
import triton.language as tl

from tilewright.matmul.kernels.overlap import await_inputs
from tilewright.matmul.kernels.schedule import expert_sizes, grouped_order


@triton.jit(do_not_specialize=["m"])
def weight_gradient_kernel(
    left,
    right,
    rows_per_expert,
    out,
    m,
    height,
    width,
    experts,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """out[e] = left[rows of e].T @ right[rows of e], with all three contiguous."""
    await_inputs(OVERLAP)
    down, across = tl.cdiv(height, BLOCK), tl.cdiv(width, BLOCK)
    expert = tl.program_id(0) // (down * across)
    top, side = grouped_order(tl.program_id(0) % (down * across), down, across, 8)
    sizes = expert_sizes(rows_per_expert, experts, m, EXPERT_LANES)
    lanes = tl.arange(0, EXPERT_LANES)
    start = tl.sum(tl.where(lanes < expert, sizes, 0), 0)
    end = tl.minimum(tl.sum(tl.where(lanes <= expert, sizes, 0), 0), m)
    lines = top * BLOCK + tl.arange(0, BLOCK)
    columns = side * BLOCK + tl.arange(0, BLOCK)
    pointers = out + (expert.to(tl.int64) * height + lines[:, None]) * width + columns[None, :]
    inside = (lines < height)[:, None] & (columns < width)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    # An empty expert takes one step of padding: a loop that might not run makes ptxas wait for
    # each tensor-core instruction in turn.
    for step in range(tl.maximum(tl.cdiv(end - start, BLOCK_ROWS), 1)):
        rows = (start + step * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
        left_mask = (rows < end) & (lines < height)[None, :]
        right_mask = (rows < end) & (columns < width)[None, :]
        left_tile = tl.load(left + rows * height + lines[None, :], mask=left_mask, other=0.0)
        right_tile = tl.load(right + rows * width + columns[None, :], mask=right_mask, other=0.0)
        total = tl.dot(left_tile.T, right_tile, total, input_precision=PRECISION)
    tl.store(pointers, total, mask=inside)
