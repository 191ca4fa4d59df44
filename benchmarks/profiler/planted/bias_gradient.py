"""A program sums each block of columns from top to bottom. The cure splits the rows too."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def column_sums(x, out, rows, WIDTH: tl.constexpr):
    columns, total = tl.program_id(0) * 128 + tl.arange(0, 128), tl.zeros((32, 128), tl.float32)
    for start in range(0, rows, 32):
        at = tl.program_id(1) * rows + start + tl.arange(0, 32)
        total += tl.load(x + at[:, None] * WIDTH + columns)
    tl.atomic_add(out + columns, tl.sum(total, 0))


def build(cured, scale):
    x = torch.rand(int(32768 * scale), 2048, device="cuda", dtype=torch.bfloat16)
    out, parts = torch.zeros(2048, device="cuda"), 64 if cured else 1
    return lambda: column_sums[16, parts](x, out, len(x) // parts, WIDTH=2048)  # the cause
