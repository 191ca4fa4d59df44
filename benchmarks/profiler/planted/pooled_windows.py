"""Max pooling has a program for each pixel of 64 channels. The cure gives each 32 pixels."""

import torch
import triton
import triton.language as tl

KIND = "small-programs"


@triton.jit
def pool(x, out, SIDE: tl.constexpr, C: tl.constexpr, PIXELS: tl.constexpr):
    pixel, c = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, C)[None, :]
    row, column = pixel // (SIDE // 2), pixel % (SIDE // 2)
    corner = x + (2 * row * SIDE + 2 * column) * C + c
    upper = tl.maximum(tl.load(corner), tl.load(corner + C))
    lower = tl.maximum(tl.load(corner + SIDE * C), tl.load(corner + SIDE * C + C))
    tl.store(out + pixel * C + c, tl.maximum(upper, lower))


def build(cured, scale):
    images, each = int(48 * scale), 32 if cured else 1
    x = torch.randn(images, 224, 224, 64, device="cuda", dtype=torch.float16)
    out = x.new_empty(images, 112, 112, 64)
    return lambda: pool[(images * 112 * 112 // each,)](x, out, 224, 64, each)  # the cause
