"""Two warps hold a row and its weights, which their registers cannot. The cure has sixteen."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def norm(x, residual, weight, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + at).to(tl.float32) + tl.load(residual + at)
    row -= tl.sum(row) / WIDTH
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-5) * tl.load(weight + columns))


def build(cured, scale):
    x, residual, out = torch.rand(3, int(1500 * scale), 32768, device="cuda", dtype=torch.bfloat16)
    warps = 16 if cured else 2
    return lambda: norm[(len(x),)](x, residual, x[0], out, 32768, num_warps=warps)  # the cause
