"""One program finds the largest logit of each of a few long rows. The cure takes them in parts."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def largest(logits, out, length, BLOCK: tl.constexpr):
    top = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, length, BLOCK):
        at = tl.program_id(0) * length + start + tl.arange(0, BLOCK)
        top = tl.maximum(top, tl.load(logits + at))
    tl.store(out + tl.program_id(0), tl.max(top))


def build(cured, scale):
    logits, programs = torch.randn(48, int(2**19 * scale), device="cuda"), 48 * (32 if cured else 1)
    out, length = logits.new_empty(programs), logits.numel() // programs
    return lambda: largest[(programs,)](logits, out, length, BLOCK=1024)  # the cause
