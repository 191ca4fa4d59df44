"""A program for each of 135 heads, on 132 SMs. The cure has one for each block of rows."""

import torch
import triton
import triton.language as tl

KIND = "ragged-wave"


@triton.jit
def score_sums(q, k, out, blocks, LENGTH: tl.constexpr):
    features, lanes = tl.arange(0, 128), tl.arange(0, 128)
    for block in range(tl.program_id(0) * blocks, (tl.program_id(0) + 1) * blocks):
        rows, head = block * 128 + lanes, block * 128 // LENGTH
        queries, total = tl.load(q + rows[:, None] * 128 + features), tl.zeros((128,), tl.float32)
        for start in range(0, LENGTH, 128):
            keys = tl.load(k + (head * LENGTH + start + lanes)[:, None] * 128 + features)
            total += tl.sum(tl.dot(queries, keys.T), 1)
        tl.store(out + rows, total)


def build(cured, scale):
    length = int(2048 * scale)
    q, k = torch.randn(2, 135 * length, 128, device="cuda", dtype=torch.float16)
    out, blocks = torch.empty(len(q), device="cuda"), 1 if cured else length // 128
    launch = score_sums[(len(q) // 128 // blocks,)]
    return lambda: launch(q, k, out, blocks, length, num_warps=8, num_stages=4)  # the cause
