"""One program finds the nearest neighbours for a whole cloud. The cure has one for 64 points."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def nearest(a, b, out, span, N: tl.constexpr):
    cloud = tl.program_id(0)
    for first in range(0, span, 64):
        mine = tl.program_id(1) * span + first + tl.arange(0, 64)
        p, best = a + cloud * 3 * N + mine[:, None], tl.full((64, 64), float("inf"), tl.float32)
        x, y, z = tl.load(p), tl.load(p + N), tl.load(p + 2 * N)
        for start in range(0, N, 64):
            q = b + cloud * 3 * N + start + tl.arange(0, 64)[None, :]
            dx, dy, dz = x - tl.load(q), y - tl.load(q + N), z - tl.load(q + 2 * N)
            best = tl.minimum(best, dx * dx + dy * dy + dz * dz)
        tl.store(out + cloud * N + mine, tl.min(best, 1))


def build(cured, scale):
    clouds, n = 40, int(3072 * scale)
    a, b = torch.randn(2, clouds, 3, n, device="cuda")
    out, span = a.new_empty(clouds, n), 64 if cured else n
    return lambda: nearest[clouds, n // span](a, b, out, span, n, num_warps=8)  # the cause
