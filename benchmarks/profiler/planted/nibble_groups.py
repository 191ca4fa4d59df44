"""A program dequantises one group of 32 four-bit weights. The cure gives it 128 groups."""

import torch
import triton
import triton.language as tl

KIND = "small-programs"


@triton.jit
def dequantise(packed, scales, out, GROUPS: tl.constexpr):
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    pairs = tl.load(packed + group * 16 + tl.arange(0, 16))
    levels = tl.interleave(pairs & 15, pairs >> 4).to(tl.float16) - 8
    tl.store(out + group * 32 + tl.arange(0, 32), levels * tl.load(scales + group))


def build(cured, scale):
    groups, each = int(14336 * scale) * 4096 // 32, 128 if cured else 1
    packed = torch.randint(256, (groups, 16), device="cuda", dtype=torch.uint8)
    scales = torch.rand(groups, device="cuda", dtype=torch.float16)
    out = scales.new_empty(groups, 32)
    return lambda: dequantise[(groups // each,)](packed, scales, out, each)  # the cause
