"""134 long programs each fill an SM, so two run on alone. The cure cuts each into eight."""

import torch
import triton
import triton.language as tl

KIND = "ragged-wave"


@triton.jit
def shoot(xs, ys, stars, source_x, source_y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(xs + at), tl.load(ys + at)
    bent_x, bent_y = x, y
    for star in range(count):
        dx, dy = x - tl.load(stars + 3 * star), y - tl.load(stars + 3 * star + 1)
        pull = tl.load(stars + 3 * star + 2) / (dx * dx + dy * dy + 1e-4)
        bent_x -= pull * dx
        bent_y -= pull * dy
    tl.store(source_x + at, bent_x)
    tl.store(source_y + at, bent_y)


def build(cured, scale):
    rays, count = 1072 * 1024, int(2048 * scale)
    xs, ys = torch.rand(2, rays, device="cuda")
    stars = torch.rand(count, 3, device="cuda")
    stars[:, 2] /= count
    source = torch.empty(2, rays, device="cuda")
    block, warps = (1024, 4) if cured else (8192, 32)

    def step():
        shoot[(rays // block,)](xs, ys, stars, *source, count, block, num_warps=warps)  # the cause
        return source

    return step
