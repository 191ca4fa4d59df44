"""A banded product has a lane for each row, and the band in rows. The cure transposes it."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def banded(band, x, out, row_stride, diagonal_stride, diagonals, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float64)
    for d in range(diagonals):
        entries = tl.load(band + rows * row_stride + d * diagonal_stride)  # the cause
        total += entries * tl.load(x + rows + d)
    tl.store(out + rows, total)


def build(cured, scale):
    n, diagonals = int(2**21 * scale), 27
    x = torch.randn(n + diagonals, device="cuda", dtype=torch.float64)
    band = x.new_empty(diagonals, n).T if cured else x.new_empty(n, diagonals)
    band, out = band.normal_(), x.new_empty(n)
    return lambda: banded[(n // 512,)](band, x, out, *band.stride(), diagonals, 512)
