"""The sum over k for one tile."""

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


@triton.jit
def zero_sum(V: tl.constexpr):
    """Hopper's tensor cores take 64 lines on the left but as few as 8 on the right, so a product
    with few rows is computed transposed."""
    LEFT: tl.constexpr = V.block_n if V.swap_operands else V.block_m
    RIGHT: tl.constexpr = V.block_m if V.swap_operands else V.block_n
    return tl.zeros((LEFT, RIGHT), tl.float32)


@triton.jit
def multiply(a_tile, b_tile, total, V: tl.constexpr):
    if a_tile.dtype.primitive_bitwidth > b_tile.dtype.primitive_bitwidth:
        b_tile = b_tile.to(tl.float16).to(a_tile.dtype)  # sm_89 has no direct way to bf16
    if V.swap_operands:
        left, right = b_tile, a_tile
    else:
        left, right = a_tile, b_tile
    if V.imprecise_products > 0 and total is not None:
        total = tl.dot(left, right.T, total, max_num_imprecise_acc=V.imprecise_products)
    else:
        total = tl.dot(left, right.T, total, input_precision=V.input_precision)
    return total


@triton.jit
def as_tile(total, V: tl.constexpr):
    """A sum as [block_m, block_n], with each gate beside its partner."""
    if V.swap_operands:
        total = total.T
    if V.stacked == "halves":
        total = total.reshape(V.block_m, 2, V.block_n // 2).permute(0, 2, 1)
        total = total.reshape(V.block_m, V.block_n)
    return total


@triton.jit
def awaited(total, V: tl.constexpr):
    """Any use of the sum makes Triton wait for it. ptxas then drops the move."""
    if V.await_products:
        total = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1
        )
    return total


@triton.jit
def tile_product(a, b, extras, strides, place, sizes, k, first_step, steps, V: tl.constexpr):
    """The fp32 [block_m, block_n] sum over `steps` blocks of k."""
    rows, columns = rows_of(extras, place, sizes, V), columns_of(place, sizes, V)
    total = zero_sum(V)
    if V.a_blocks or V.b_blocks:
        scales = block_scales(extras, rows, columns, strides, place, first_step * V.block_k, k, V)
    for step in range(steps):
        at = (first_step + step) * V.block_k
        a_tile = load_rows(a, rows, strides, place, at, k, V)
        if V.a_blocks or V.b_blocks:
            b_tile = load_columns(b, columns, strides, place, at, k, V)
            factor = scales[0] * scales[1]
            # A step ahead, since Triton pipelines only what the tensor cores read.
            scales = block_scales(extras, rows, columns, strides, place, at + V.block_k, k, V)
            # Fused even in batch-invariant mode, as in halves.py.
            total = tl.fma(multiply(a_tile, b_tile, None, V), factor, total)
        else:
            total = multiply(a_tile, load_columns(b, columns, strides, place, at, k, V), total, V)
        total = awaited(total, V)
    return as_tile(total, V)


@triton.jit
def product_of_halves(a, b, extras, strides, place, sizes, k, first_step, steps, V: tl.constexpr):
    """One copy cannot lay gates beside their partners as the tensor cores need: each has a sum."""
    rows, to_gates = rows_of(extras, place, sizes, V), moved(place, 0, -(place[4] // 2))
    HEIGHT: tl.constexpr = V.block_m
    WIDTH: tl.constexpr = V.block_n // 2
    gates = tl.zeros((HEIGHT, WIDTH), tl.float32)
    partners = gates
    for step in range(steps):
        at = (first_step + step) * V.block_k
        a_tile = load_rows(a, rows, strides, place, at, k, V)
        first = load_columns(b, None, strides, to_gates, at, k, V)
        second = load_columns(b, None, strides, moved(to_gates, 0, sizes[2]), at, k, V)
        partners = multiply(a_tile, second, partners, V)
        gates = awaited(multiply(a_tile, first, gates, V), V)
    return tl.join(gates, partners).reshape(V.block_m, V.block_n)


@triton.jit
def product_in_parts(
    a, b, rest, extras, strides, places, sizes, k, first_step, steps, MAIN: tl.constexpr,
    REST: tl.constexpr,
):  # fmt: skip
    """The sums of a tile that is no power of two high. Its two parts share their weights."""
    rows, columns = rows_of(extras, places[0], sizes, MAIN), columns_of(places[0], sizes, MAIN)
    last_rows = rows_of(extras, places[1], sizes, REST)
    total, remainder = zero_sum(MAIN), zero_sum(REST)
    for step in range(steps):
        at = (first_step + step) * MAIN.block_k
        a_tile = load_rows(a, rows, strides, places[0], at, k, MAIN)
        b_tile = load_columns(b, columns, strides, places[0], at, k, MAIN)
        rest_tile = load_rows(rest, last_rows, strides, places[1], at, k, REST)
        total = multiply(a_tile, b_tile, total, MAIN)
        remainder = multiply(rest_tile, b_tile, remainder, REST)
    return as_tile(total, MAIN), as_tile(remainder, REST)
