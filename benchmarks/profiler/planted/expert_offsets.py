"""Each expert's weights start at an offset read from a table. The cure says that it is aligned."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def experts(x, weights, starts, out, HINT: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    start, total = tl.load(starts + tl.program_id(1)), tl.zeros((64, 128), tl.float32)
    if HINT:
        start = tl.multiple_of(start, 16)
    for k in range(0, K, 64):
        at = k + tl.arange(0, 64)
        right = tl.load(weights + start + columns * K + at[:, None])  # the cause
        total = tl.dot(tl.load(x + rows * K + at[None, :]), right, total)
    tl.store(out + rows * N + columns, total.to(tl.bfloat16))


def build(cured, scale):
    blocks, n, k = int(128 * scale), 1408, 2048
    x = torch.randn(blocks * 64, k, device="cuda", dtype=torch.bfloat16)
    weights, out = x.new_empty(blocks // 8, n, k).normal_(), x.new_empty(len(x), n)
    starts = torch.arange(blocks, device="cuda") // 8 * (n * k)
    return lambda: experts[n // 128, blocks](x, weights, starts, out, cured, n, k)
