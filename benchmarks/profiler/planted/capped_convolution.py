"""A convolution's registers are capped at 64, to fit more programs. The cure lifts the cap."""

import torch
import triton
import triton.language as tl

KIND = "spill"


@triton.jit
def convolve(x, w, out, C: tl.constexpr, TAPS: tl.constexpr):
    times = tl.program_id(0) * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    channels = tl.program_id(1) * 128 + tl.arange(0, 128)
    for start in range(0, TAPS * C, 16):
        at = start + tl.arange(0, 16)
        window = tl.load(x + times[:, None] * C + at)
        taps = tl.load(w + at[:, None] * C + channels)
        total = tl.dot(window, taps, total, input_precision="ieee")
    tl.store(out + times[:, None] * C + channels, tl.maximum(total, 0))


def build(cured, scale):
    length, c, taps, cap = int(32768 * scale), 256, 3, None if cured else 64
    x, w = torch.randn(length + taps, c, device="cuda"), torch.randn(taps * c, c, device="cuda")
    out, launch = x.new_empty(length, c), convolve[length // 128, c // 128]
    return lambda: launch(x, w, out, c, taps, num_warps=8, maxnreg=cap)  # the cause
