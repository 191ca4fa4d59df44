"""A tile of L1 distances is too large for the registers. The cure has a quarter of it."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def distances(a, b, out, m, n, features, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for f in range(features):
        left, right = tl.load(a + f * m + rows), tl.load(b + f * n + columns)
        total += tl.abs(left[:, None] - right[None, :])
    tl.store(out + rows[:, None] * n + columns, total)


def build(cured, scale):
    m, n, features, block = int(4096 * scale), 8192, 32, 128 if cured else 256
    a, b = torch.randn(features, m, device="cuda"), torch.randn(features, n, device="cuda")
    out = a.new_empty(m, n)
    return lambda: distances[m // block, n // block](a, b, out, m, n, features, block)  # the cause
