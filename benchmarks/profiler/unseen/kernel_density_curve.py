"""Wide tiles of the curve leave only 32 programs. The cure takes narrow tiles, and has 512."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def density(points, samples, out, n, bandwidth, POINTS: tl.constexpr, SAMPLES: tl.constexpr):
    at = tl.program_id(0) * POINTS + tl.arange(0, POINTS)
    x, inverse = tl.load(points + at)[:, None], 1 / bandwidth
    total = tl.zeros((POINTS, SAMPLES), tl.float32)
    for start in range(0, n, SAMPLES):
        z = (x - tl.load(samples + start + tl.arange(0, SAMPLES))[None, :]) * inverse
        total += tl.exp(-0.5 * z * z)
    tl.store(out + at, tl.sum(total, 1) * 0.39894228 * inverse / n)


def build(cured, scale):
    n, count = int(131072 * scale), 2048
    samples = torch.randn(n, device="cuda")
    points = torch.linspace(-4, 4, count, device="cuda")
    out, tile = torch.empty_like(points), 4 if cured else 64
    grid = (count // tile,)

    def step():
        density[grid](points, samples, out, n, 0.05, tile, 8192 // tile, num_warps=8)  # the cause
        return out

    return step
