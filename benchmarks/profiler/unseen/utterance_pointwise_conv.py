"""A load is masked along time by each clip's length. The cure masks only the result."""

import torch
import triton
import triton.language as tl

KIND = "unvectorized"


@triton.jit
def mix(x, weight, lengths, out, WHOLE: tl.constexpr, C: tl.constexpr, T: tl.constexpr):
    clip = tl.program_id(2)
    channels = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    times = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    length = tl.load(lengths + clip)
    limit = T if WHOLE else length
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, C, 64):
        at = start + tl.arange(0, 64)
        frames = tl.load(x + (clip * C + at[:, None]) * T + times, times < limit, 0.0)  # the cause
        total = tl.dot(tl.load(weight + channels * C + at[None, :]), frames, total)
    total = tl.where(times < length, tl.maximum(total, 0.0), 0.0)
    tl.store(out + (clip * C + channels) * T + times, total.to(tl.float16))


def build(cured, scale):
    clips, channels, frames = int(32 * scale), 1024, 1536
    x = torch.randn(clips, channels, frames, device="cuda", dtype=torch.float16)
    weight, out = x.new_empty(channels, channels).normal_(0, 0.03), torch.empty_like(x)
    lengths = torch.randint(frames - 200, frames, (clips,), device="cuda", dtype=torch.int32)
    grid = (channels // 128, frames // 128, clips)

    def step():
        mix[grid](x, weight, lengths, out, cured, channels, frames, num_warps=8)
        return out

    return step
