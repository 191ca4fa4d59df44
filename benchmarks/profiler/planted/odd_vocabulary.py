"""A head's weights have a row for each feature, of an odd length. The cure pads the rows."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def head(x, weights, out, stride, WORDS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    words = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((128, 64), tl.float32)
    for start in range(0, WIDTH, 64):
        at = start + tl.arange(0, 64)
        right = tl.load(weights + at[:, None] * stride + words)  # the cause
        total = tl.dot(tl.load(x + rows * WIDTH + at[None, :]), right, total)
    tl.store(out + rows * WORDS + words, total.to(tl.bfloat16))


def build(cured, scale):
    x = torch.randn(int(2048 * scale), 768, device="cuda", dtype=torch.bfloat16)
    weights, out = x.new_empty(768, 50272 if cured else 50257).normal_(), x.new_empty(len(x), 50240)
    return lambda: head[len(x) // 128, 785](x, weights, out, weights.stride(0), 50240, 768)
