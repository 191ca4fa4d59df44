"""Two accumulators are too much for four warps. The cure has eight."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def gated(x, up, gate, out, n, k, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    a, b = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, 32):
        at = start + tl.arange(0, 32)
        left = tl.load(x + rows * k + at[None, :])
        a = tl.dot(left, tl.load(up + at[:, None] * n + columns), a)
        b = tl.dot(left, tl.load(gate + at[:, None] * n + columns), b)
    tl.store(out + rows * n + columns, (a * tl.maximum(b, 0)).to(tl.bfloat16))


def build(cured, scale):
    m, n, k = int(4096 * scale), 3072, 1024
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    (up, gate), out = x.new_empty(2, k, n).normal_(), x.new_empty(m, n)
    launch, warps = gated[m // 128, n // 128], 8 if cured else 4
    return lambda: launch(x, up, gate, out, n, k, 128, num_warps=warps)  # the cause
