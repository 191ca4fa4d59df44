"""A weight follows a scalar gate in a flat parameter buffer. The cure aligns each parameter."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def project(x, flat, weight, out, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(1) * 128 + tl.arange(0, 128)
    columns = tl.program_id(0) * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(x + rows[:, None] * K + k)
        right = tl.load(weight + k[:, None] * N + columns)  # the cause
        total = tl.dot(left, right, total)
    tl.store(out + rows[:, None] * N + columns, total * tl.load(flat).to(tl.float32))


def build(cured, scale):
    m, n, k, offset = int(8192 * scale), 3072, 2048, 64 if cured else 1
    flat = torch.randn(offset + k * n, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    weight, out = flat[offset:].view(k, n), x.new_empty(m, n)
    return lambda: project[n // 128, m // 128](x, flat, weight, out, n, k, num_warps=8)
