"""A sigmoid contrastive loss's gradient has 128 images in a tile. The cure has 64."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def backward(images, texts, grad, n, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    rows, d = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, D)
    mine, total = tl.load(images + rows[:, None] * D + d), tl.zeros((M, D), tl.float32)
    for start in range(0, n, N):
        columns = start + tl.arange(0, N)
        theirs = tl.load(texts + columns[:, None] * D + d)
        p = tl.sigmoid(10 * tl.dot(mine, theirs.T) - 10)
        p = tl.where(rows[:, None] == columns, p - 1, p)
        total = tl.dot(p.to(theirs.dtype), theirs, total)
    tl.store(grad + rows[:, None] * D + d, total * (10 / n))


def build(cured, scale):
    m, n, d, block = int(32768 * scale), int(4096 * scale), 256, 64 if cured else 128
    images = torch.randn(m, d, device="cuda", dtype=torch.bfloat16) / 16
    texts = torch.randn(n, d, device="cuda", dtype=torch.bfloat16) / 16
    grad, launch = torch.empty_like(images), backward[(m // block,)]
    return lambda: launch(images, texts, grad, n, block, 32, d, num_stages=2)  # the cause
