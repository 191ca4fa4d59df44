"""The sum over k of a tile with mxfp4 weights.

Triton's own decoding gives each thread the order of k that the tensor cores want, and so reads
the weights a byte at a time. Any order gives the same sum if both operands have it. So on Hopper a
thread decodes 16 adjacent bytes, which share a scale, and the activations are reordered instead.
Many activations would cost more to reorder, so then the weights are decoded to shared memory.
"""

import triton
import triton.language as tl

from tilewright.matmul.kernels.operands import (
    columns_of,
    line_pointers,
    load_columns,
    load_lines,
    load_rows,
    rows_of,
)
from tilewright.matmul.kernels.product import as_tile, awaited, zero_sum


def _decoding() -> str:
    """PTX that makes bf16 of four bytes: their low halves in $0 and $1, and the high in $2 and $3.

    One integer product copies a value's sign to the top, and its other bits to the low end of the
    exponent. As bf16, that is the value times 2**-126, whether or not it is subnormal.
    """
    lines = [
        ".reg .b32 first, second, bits, factor, zero",
        "mov.b32 factor, 0x7e807e80",
        "mov.b32 zero, 0x80008000",
        "prmt.b32 first, $4, 0, 0x4140",
        "prmt.b32 second, $4, 0, 0x4342",
    ]
    for result, (pair, shift) in enumerate((p, s) for s in (0, 4) for p in ("first", "second")):
        lines += [
            f"and.b32 bits, {pair}, {0x000F000F << shift:#x}",
            f"mul.lo.u32 bits, bits, {0x1040 >> shift:#x}",
            "and.b32 bits, bits, 0x81c081c0",
            f"fma.rn.bf16x2 ${result}, bits, factor, zero",
        ]
    return f"{{ {'; '.join(lines)}; }}"


_DECODING = tl.constexpr(_decoding())
_SECTOR_BYTES = tl.constexpr(32)


@triton.jit
def _reordered(tile):
    """Of each 128, the t-th 32 go to the places that thread t of every four holds."""
    by_bits = tile.reshape(tile.shape[0], tile.shape[1] // 128, 4, 8, 2, 2)
    return by_bits.permute(0, 1, 3, 5, 2, 4).reshape(tile.shape[0], tile.shape[1])


@triton.jit
def _load_weights(b, extras, columns, strides, place, step, k, V: tl.constexpr):
    """A step's packed values, and the exponents of their scales."""
    GROUPS: tl.constexpr = V.block_k // 32
    packed = load_columns(b, columns, strides, place, step * (V.block_k // 2), k // 2, V)
    pointers = line_pointers(extras.b_scale, strides.b_scale, place[1], columns[0], GROUPS)
    along_k = strides.b_scale[2]
    return packed, load_lines(pointers, along_k, columns[1], step * GROUPS, k // 32, V.even_k, "")


@triton.jit
def _prefetch_scales(scales, strides, place, columns, k):
    """Triton cannot pipeline loads of single bytes, so each step would wait for memory."""
    lines = line_pointers(scales, strides, place[1], tl.where(columns[1], columns[0], 0), 1)
    for start in range(0, tl.minimum(k, k // 32 + _SECTOR_BYTES), 4 * _SECTOR_BYTES):
        at = tl.minimum(start + tl.arange(0, 4) * _SECTOR_BYTES, k // 32 - 1).to(tl.int64)
        pointers = lines + at[None, :] * strides[2]
        tl.inline_asm_elementwise(
            "prefetch.global.L1 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def _decoded(packed, exponents):
    low, high = tl.inline_asm_elementwise(
        _DECODING, "=r,=r,=r,=r,r", [packed], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=4
    )
    scales = (exponents.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
    groups = tl.join(low, high).reshape(scales.shape[0], scales.shape[1], 32)
    return (groups * scales[:, :, None]).reshape(packed.shape[0], 2 * packed.shape[1])


@triton.jit
def mxfp4_product(a, b, extras, strides, place, sizes, k, first_step, steps, V: tl.constexpr):
    rows, columns = rows_of(extras, place, sizes, V), columns_of(place, sizes, V)
    total = zero_sum(V)
    if V.own_decoding:
        _prefetch_scales(extras.b_scale, strides.b_scale, place, columns, k)
    if V.own_decoding and not V.swap_operands:
        # The weights of the next step are decoded while the tensor cores multiply this step's.
        packed, exponents = _load_weights(b, extras, columns, strides, place, first_step, k, V)
        weights = _decoded(packed, exponents)
        for step in tl.range(steps, num_stages=V.num_stages):
            a_tile = load_rows(a, rows, strides, place, (first_step + step) * V.block_k, k, V)
            ahead = first_step + tl.minimum(step + 1, steps - 1)
            packed, exponents = _load_weights(b, extras, columns, strides, place, ahead, k, V)
            following = _decoded(packed, exponents)
            total, weights = tl.dot(a_tile, weights.T, total), following
    else:
        for step in range(steps):
            a_tile = load_rows(a, rows, strides, place, (first_step + step) * V.block_k, k, V)
            packed, exponents = _load_weights(
                b, extras, columns, strides, place, first_step + step, k, V
            )
            if V.own_decoding:
                weights = _reordered(_decoded(packed, exponents))
                total = tl.dot(weights, _reordered(a_tile).T, total)
            else:
                FORMAT: tl.constexpr = "bf16" if a_tile.dtype == tl.bfloat16 else "fp16"
                total = tl.dot_scaled(
                    a_tile, None, FORMAT, packed.T, exponents, "e2m1", total, True
                )
            total = awaited(total, V)
    return as_tile(total, V)
