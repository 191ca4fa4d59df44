"""A LoRA's down projection, in tiles of 128 tokens, has 16 programs. The cure is split-k."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def shrink(x, a, out, span, WIDTH: tl.constexpr, RANK: tl.constexpr):
    rows, ranks = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, RANK)[None, :]
    total = tl.zeros((128, RANK), tl.float32)
    for start in range(0, span, 64):
        at = tl.program_id(1) * span + start + tl.arange(0, 64)
        left = tl.load(x + rows * WIDTH + at[None, :])
        total = tl.dot(left, tl.load(a + ranks * WIDTH + at[:, None]), total)
    tl.atomic_add(out + rows * RANK + ranks, total, sem="relaxed")


def build(cured, scale):
    width, parts = int(28672 * scale), 14 if cured else 1
    x = torch.randn(2048, width, device="cuda", dtype=torch.bfloat16)
    a = x.new_empty(16, width).normal_(std=0.01)

    def step():
        out = torch.zeros(2048, 16, device="cuda")
        shrink[16, parts](x, a, out, width // parts, width, 16)  # the cause
        return out

    return step
