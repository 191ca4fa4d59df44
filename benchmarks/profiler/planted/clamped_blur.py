"""A vertical blur clamps its columns at the image's edge. The cure masks them."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def blur(image, taps, out, width, TAPS: tl.constexpr, CLAMP: tl.constexpr):
    rows = (tl.program_id(1) * 32 + tl.arange(0, 32))[:, None]
    columns = (tl.program_id(0) * 64 + tl.arange(0, 64))[None, :]
    if CLAMP:
        read, inside = tl.minimum(columns, width - 1), None
    else:
        read, inside = columns, columns < width
    total = tl.zeros((32, 64), tl.float16)
    for tap in range(TAPS):
        pixels = tl.load(image + (rows + tap) * width + read, inside)  # the cause
        total += pixels * tl.load(taps + tap)
    tl.store(out + rows * width + columns, total, columns < width)


def build(cured, scale):
    height, width, n = int(8192 * scale), 10_000, 21
    image = torch.rand(height + n - 1, width, device="cuda", dtype=torch.float16)
    taps, out = image.new_full((n,), 1 / n), image.new_empty(height, width)
    return lambda: blur[triton.cdiv(width, 64), height // 32](image, taps, out, width, n, not cured)
