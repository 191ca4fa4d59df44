"""Converts a result to fp8 with a scale that is computed from it."""

import triton
import triton.language as tl

from tilewright.matmul.kernels.overlap import admit_next_kernel, await_inputs


@triton.jit
def quantize_kernel(
    wide,
    peaks,
    out,
    scales,
    width,
    PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program converts one row. `peaks` holds the largest magnitude of each row, or of all."""
    await_inputs(OVERLAP)
    admit_next_kernel(OVERLAP)
    LIMIT: tl.constexpr = 57344.0 if out.dtype.element_ty.is_fp8e5() else 448.0
    row = tl.program_id(0).to(tl.int64)
    slot = row if PER_ROW else tl.zeros_like(row)
    peak = tl.load(peaks + slot)
    scale = tl.where(peak == 0, 1.0, tl.maximum(peak / LIMIT, 1.1754944e-38, tl.PropagateNan.ALL))
    tl.store(scales + slot, scale, mask=slot == row)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tile = tl.load(wide + row * width + columns, mask=columns < width, other=0.0) / scale
        tile = tl.clamp(tile, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        tl.store(out + row * width + columns, tile, mask=columns < width)
