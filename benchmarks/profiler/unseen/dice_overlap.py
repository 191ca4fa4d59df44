"""One program sums a whole volume of a small batch. The cure splits each among many programs."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def overlap(logits, labels, partial, span, BLOCK: tl.constexpr):
    part = tl.program_id(0)
    shared, both = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, span, BLOCK):
        at = part * span + start + tl.arange(0, BLOCK)
        guess = tl.sigmoid(tl.load(logits + at).to(tl.float32))
        truth = tl.load(labels + at).to(tl.float32)
        shared += guess * truth
        both += guess + truth
    tl.store(partial + 2 * part, tl.sum(shared))
    tl.store(partial + 2 * part + 1, tl.sum(both))


def build(cured, scale):
    volumes, voxels = 12, int(256 * scale) * 128 * 128
    logits = torch.randn(volumes, voxels, device="cuda", dtype=torch.bfloat16)
    labels = (logits + torch.randn_like(logits) > 1).to(torch.bfloat16)
    splits = 64 if cured else 1
    partial, span = torch.empty(volumes, splits, 2, device="cuda"), voxels // splits

    def step():
        overlap[(volumes * splits,)](logits, labels, partial, span, 4096, num_warps=16)  # the cause
        shared, both = partial.sum(1).unbind(1)
        return 2 * shared / both

    return step
