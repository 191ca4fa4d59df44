"""Half a million programs of 64 elements each. The cure has larger tiles."""

import torch
import triton
import triton.language as tl

KIND = "small-programs"


@triton.jit
def double(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) * 2)


def build(cured, scale):
    x, out = torch.ones(2, int(2**25 * scale), device="cuda")
    block, warps = (1024, 4) if cured else (64, 1)
    return lambda: double[(len(x) // block,)](x, out, block, num_warps=warps)  # the cause
