"""Hopper's fp8 product in two halves, of its rows or of its depth.

The tensor cores sum fp8 in a short accumulator, and stand idle while it is added to the fp32 total.
Both ways shorten that wait, and add the same parts in the same order as `tile_product`.
"""

import triton
import triton.language as tl

from tilewright.matmul.kernels.operands import (
    block_scales,
    columns_of,
    load_columns,
    load_rows,
    moved,
    rows_of,
)
from tilewright.matmul.kernels.product import as_tile, multiply, zero_sum
from tilewright.matmul.kernels.variant import with_rows


@triton.jit
def _add_in_place(total, part, scales, V: tl.constexpr):
    """LLVM would move a plain product across the tensor cores' instructions and their waits."""
    if V.a_blocks or V.b_blocks:
        operands = part, scales[0] * scales[1], total
        total = tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, tl.float32, is_pure=False, pack=1
        )
    else:
        total += part
    return total


@triton.jit
def product_by_rows(a, b, extras, strides, place, sizes, k, first_step, steps, V: tl.constexpr):
    """If one product needs two short accumulators, ptxas waits for each instruction in turn."""
    HALF: tl.constexpr = with_rows(V, V.block_m // 2)
    SCALED: tl.constexpr = V.a_blocks or V.b_blocks
    below, columns = moved(place, HALF.block_m, 0), columns_of(place, sizes, V)
    rows = rows_of(extras, place, sizes, HALF), rows_of(extras, below, sizes, HALF)
    upper, lower = zero_sum(HALF), zero_sum(HALF)
    start = first_step * V.block_k
    above_scales = block_scales(extras, rows[0], columns, strides, place, start, k, HALF)
    below_scales = block_scales(extras, rows[1], columns, strides, below, start, k, HALF)
    for step in range(steps):
        at = (first_step + step) * V.block_k
        scales = above_scales, below_scales
        ahead = at + V.block_k
        above_scales = block_scales(extras, rows[0], columns, strides, place, ahead, k, HALF)
        below_scales = block_scales(extras, rows[1], columns, strides, below, ahead, k, HALF)
        upper_rows = load_rows(a, None, strides, place, at, k, HALF)
        b_tile = load_columns(b, None, strides, place, at, k, HALF)
        if not SCALED:
            lower_rows = load_rows(a, None, strides, below, at, k, HALF)
        upper = _add_in_place(upper, multiply(upper_rows, b_tile, None, HALF), scales[0], V)
        if SCALED:
            # The wait for this copy keeps ptxas from starting both products at once, and spilling.
            lower_rows = load_rows(a, None, strides, below, at, k, HALF)
        lower = _add_in_place(lower, multiply(lower_rows, b_tile, None, HALF), scales[1], V)
    return tl.join(upper, lower).permute(2, 0, 1).reshape(2 * HALF.block_m, upper.shape[1])


@triton.jit
def product_by_depth(a, b, extras, strides, place, sizes, k, first_step, steps, V: tl.constexpr):
    """The second sum of a step is added in the next, so it is computed while the first is added."""
    rows, columns = rows_of(extras, place, sizes, V), columns_of(place, sizes, V)
    total, second = zero_sum(V), zero_sum(V)
    start = first_step * V.block_k
    first_scales = block_scales(extras, rows, columns, strides, place, start, k, V)
    second_scales = block_scales(extras, rows, columns, strides, place, k, k, V)  # nothing yet
    for step in range(steps):
        at = (first_step + step) * V.block_k
        middle = at + V.block_k // 2
        a_first = load_rows(a, None, strides, place, at, k, V)
        b_first = load_columns(b, None, strides, place, at, k, V)
        a_second = load_rows(a, None, strides, place, middle, k, V)
        b_second = load_columns(b, None, strides, place, middle, k, V)
        first = multiply(a_first, b_first, None, V)
        total = _add_in_place(total, second, second_scales, V)
        second_scales = block_scales(extras, rows, columns, strides, place, middle, k, V)
        second = multiply(a_second, b_second, None, V)
        total = _add_in_place(total, first, first_scales, V)
        first_scales = block_scales(extras, rows, columns, strides, place, at + V.block_k, k, V)
    return as_tile(_add_in_place(total, second, second_scales, V), V)
