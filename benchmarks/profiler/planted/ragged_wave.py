"""144 tiles for an H100's 132 SMs, so that 12 run alone. The cure is split-k."""

import torch
import triton
import triton.language as tl

KIND = "ragged-wave"


@triton.jit
def product(a, b, out, n, k, share):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    total = tl.zeros((128, 256), tl.float32)
    for start in range(0, share, 64):
        at = tl.program_id(2) * share + start + tl.arange(0, 64)
        left = tl.load(a + rows * k + at[None, :])
        total = tl.dot(left, tl.load(b + at[:, None] * n + columns), total)
    tl.atomic_add(out + rows * n + columns, total, sem="relaxed")


def build(cured, scale):
    m, n, k, parts = 1536, 3072, int(32768 * scale), 4 if cured else 1
    a = torch.ones(m, k, device="cuda", dtype=torch.float16)
    b, out = a.new_ones(k, n), torch.zeros(m, n, device="cuda")
    launch = product[m // 128, n // 256, parts]
    return lambda: launch(a, b, out, n, k, k // parts, num_warps=8)  # the cause
