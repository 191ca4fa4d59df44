"""Lanes run down the columns of each CT slice. The cure runs them along the rows."""

import torch
import triton
import triton.language as tl

KIND = "strided-access"


@triton.jit
def brightest(volume, image, depth, line_stride, lane_stride, SIDE: tl.constexpr):
    scan, line = tl.program_id(1), tl.program_id(0)
    lanes = tl.arange(0, SIDE)
    rays = volume + scan * depth * SIDE * SIDE + line * line_stride + lanes * lane_stride
    peak = tl.full((SIDE,), -1024.0, tl.float32)
    for z in range(depth):
        density = tl.load(rays + z * SIDE * SIDE)  # the cause
        peak = tl.maximum(peak, tl.where(density < 1200.0, density, -1024.0))
    tl.store(image + (scan * SIDE + line) * SIDE + lanes, peak)


def build(cured, scale):
    scans, depth, side = 4, int(96 * scale), 512
    volume = torch.empty(scans, depth, side, side, device="cuda").normal_(40, 400)
    image = volume.new_empty(scans, side, side)
    strides = (side, 1) if cured else (1, side)

    def step():
        brightest[side, scans](volume, image, depth, *strides, side)
        return image if cured else image.mT

    return step
