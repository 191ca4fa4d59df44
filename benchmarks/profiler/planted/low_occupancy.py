"""Programs of one warp, each with one small load in flight. The cure has larger ones."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def halve_rows(x, width, BLOCK: tl.constexpr):
    for start in range(0, width, BLOCK):
        at = x + tl.program_id(0) * width + start + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) / 2)


def build(cured, scale):
    rows, width = 8448, int(8192 * scale)
    x = torch.ones(rows, width, device="cuda", dtype=torch.float16)
    block, warps = (1024, 4) if cured else (32, 1)
    return lambda: halve_rows[(rows,)](x, width, BLOCK=block, num_warps=warps)  # the cause
