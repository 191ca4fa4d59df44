"""A step of a product with mxfp4 weights.

Triton's own decoding gives each thread the order of k that the tensor cores want, and so reads
the weights a byte at a time. Any order gives the same sum if both operands have it. So on Hopper a
thread decodes 16 adjacent bytes, which share a scale, and the activations are reordered instead.
"""

import triton
import triton.language as tl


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


@triton.jit
def _reordered(tile):
    """Of each 128, the t-th 32 go to the places that thread t of every four holds."""
    LINES: tl.constexpr = tile.shape[0]
    DEPTH: tl.constexpr = tile.shape[1]
    tile = tile.reshape(LINES, DEPTH // 128, 4, 8, 2, 2).permute(0, 1, 3, 5, 2, 4)
    return tile.reshape(LINES, DEPTH)


@triton.jit
def add_mxfp4_product(a_tile, packed, exponents, total, V: tl.constexpr):
    if V.own_decoding:
        low, high = tl.inline_asm_elementwise(
            _DECODING, "=r,=r,=r,=r,r", [packed], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=4
        )
        scales = (exponents.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
        groups = tl.join(low, high).reshape(scales.shape[0], scales.shape[1], 32)
        weights = (groups * scales[:, :, None]).reshape(packed.shape[0], a_tile.shape[1])
        if V.swap_operands:
            total = tl.dot(_reordered(weights), _reordered(a_tile).T, total)
        else:
            total = tl.dot(a_tile, weights.T, total)
    else:
        FORMAT: tl.constexpr = "bf16" if a_tile.dtype == tl.bfloat16 else "fp16"
        total = tl.dot_scaled(a_tile, None, FORMAT, packed.T, exponents, "e2m1", total, True)
    return total
