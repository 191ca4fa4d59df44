"""A persistent SwiGLU has one program of four warps on each SM. The cure has 32 warps in each."""

import torch
import triton
import triton.language as tl

KIND = "low-occupancy"


@triton.jit
def swiglu(gate, up, out, n, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        g = tl.load(gate + at, at < n).to(tl.float32)
        u = tl.load(up + at, at < n)
        tl.store(out + at, g * tl.sigmoid(g) * u, at < n)


def build(cured, scale):
    gate, up, out = torch.randn(3, int(6144 * scale), 11008, device="cuda", dtype=torch.bfloat16)
    n, warps = out.numel(), 32 if cured else 4
    return lambda: swiglu[(132,)](gate, up, out, n, 256 * warps, num_warps=warps)  # the cause
