"""Opacities are one field of wide records. The cure keeps them in an array of their own."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def prune(logits, stride, views, keep, threshold, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    opacity = tl.sigmoid(tl.load(logits + at * stride))  # the cause
    tl.store(keep + at, (opacity > threshold) & (tl.load(views + at) > 2))


def build(cured, scale):
    n = int(6144 * scale) * 1024
    splats = torch.randn(n, 32, device="cuda")
    logits = splats[:, 10].contiguous() if cured else splats[:, 10]
    views = torch.randint(0, 50, (n,), device="cuda", dtype=torch.uint8)
    keep = torch.empty(n, device="cuda", dtype=torch.bool)

    def step():
        prune[(n // 1024,)](logits, logits.stride(0), views, keep, 0.1, 1024)
        return keep

    return step
