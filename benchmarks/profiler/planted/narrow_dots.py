"""One warp walks each row in steps of 64. The cure has four, and steps of 1,024."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def row_dots(x, vector, out, width, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * width + at).to(tl.float32) * tl.load(vector + at)
    tl.store(out + tl.program_id(0), tl.sum(total))


def build(cured, scale):
    x = torch.rand(16384, int(8192 * scale), device="cuda", dtype=torch.float16)
    vector, out, (rows, width) = x[0].clone(), x.new_empty(len(x)), x.shape
    block, warps = (1024, 4) if cured else (64, 1)
    return lambda: row_dots[(rows,)](x, vector, out, width, block, num_warps=warps)  # the cause
