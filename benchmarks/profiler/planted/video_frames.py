"""A clip's luma is tone-mapped by a program for each of 24 frames. The cure cuts them up."""

import torch
import triton
import triton.language as tl

KIND = "small-grid"


@triton.jit
def tone_map(clip, exposures, out, pixels, BLOCK: tl.constexpr):
    frame = tl.program_id(1)
    exposure = tl.load(exposures + frame)
    for start in range(tl.program_id(0) * BLOCK, pixels, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        light = tl.load(clip + frame * pixels + at, at < pixels).to(tl.float32) * exposure
        level = 255 * tl.sqrt(light / (1 + light))
        tl.store(out + frame * pixels + at, level.to(tl.uint8), at < pixels)


def build(cured, scale):
    frames, pixels = 24, int(1080 * scale) * 1920
    clip = torch.rand(frames, pixels, device="cuda", dtype=torch.float16)
    exposures, out = 1 + torch.rand(frames, device="cuda"), clip.to(torch.uint8)
    launch = tone_map[triton.cdiv(pixels, 8192) if cured else 1, frames]
    return lambda: launch(clip, exposures, out, pixels, 8192, num_warps=16)  # the cause
